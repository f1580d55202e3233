"""Sample images from scikit-image, for the demo and as default artwork."""

from PIL import Image, ImageOps
from skimage import data


def load_cat_image() -> Image.Image:
    """Return a square centre crop of `skimage.data.chelsea`."""
    image = Image.fromarray(data.chelsea())
    return ImageOps.fit(image, (image.height, image.height))


def load_espresso_image() -> Image.Image:
    """Return `skimage.data.coffee`, which shows an instance of ImageNet's class "espresso"."""
    return Image.fromarray(data.coffee())
