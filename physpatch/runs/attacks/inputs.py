"""Converting a dataset's images and mask to a model's inputs."""

import numpy as np
from PIL import Image

from physpatch.errors import UserError, format_option
from physpatch.imaging.conversion import composite_on_white
from physpatch.io.datasets import DatasetItem
from physpatch.io.images import read_image, read_image_size
from physpatch.models.preprocessing import Preprocessing, Size

MIN_EDITABLE_LEVEL = 128  # A mask pixel at or above this 8-bit level is editable.


def validate_mask(
    mask: Image.Image, items: list[DatasetItem], preprocessing: Preprocessing
) -> None:
    """Require a mask with the size of the model's input, or with the size of every image."""
    if mask.size == preprocessing.size:
        return
    if np.asarray(preprocessing.transform_image(mask)).max() < MIN_EDITABLE_LEVEL:
        raise UserError(
            f"The model's crop removes every editable pixel of {format_option('mask')}.\n"
            f"Move the white region towards the centre, or set {format_option('resize')} if your "
            "system does not crop."
        )
    for item in items:
        try:
            image_size = read_image_size(item.source)
        except (OSError, ValueError):
            continue  # The results list this file as unreadable when its batch is read.
        if image_size != mask.size:
            raise _make_mask_size_error(mask, item, image_size, preprocessing)


def read_model_input(
    item: DatasetItem, mask: Image.Image | None, preprocessing: Preprocessing
) -> tuple[Image.Image, Image.Image]:
    """Return the image of `item` and its mask, both resized and cropped to the model's input."""
    image = composite_on_white(read_image(item.source))
    if mask is None:
        mask = Image.new("L", preprocessing.size, 255)
    elif mask.size == image.size:
        mask = preprocessing.transform_image(mask)
    elif mask.size != preprocessing.size:
        raise _make_mask_size_error(mask, item, image.size, preprocessing)
    return preprocessing.transform_image(image), mask


def _make_mask_size_error(
    mask: Image.Image, item: DatasetItem, image_size: Size, preprocessing: Preprocessing
) -> UserError:
    return UserError(
        f"The mask is {_format_size(mask.size)} pixels but {item.source.name} is "
        f"{_format_size(image_size)}.\nResize {format_option('mask')} to the size of the images, "
        f"or of the model's input ({_format_size(preprocessing.size)})."
    )


def _format_size(size: Size) -> str:
    width, height = size
    return f"{width} x {height}"
