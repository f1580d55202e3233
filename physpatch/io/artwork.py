"""Reading and validating artwork and its edit mask."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import distance_transform_edt

from physpatch.errors import UserError, format_option
from physpatch.imaging.artwork import CUT_ALPHA_THRESHOLD, Artwork
from physpatch.imaging.conversion import to_tensor
from physpatch.io.files import PathLike
from physpatch.io.images import read_image, read_image_size, read_mask
from physpatch.io.sources import ImageSource

MAX_ARTWORK_SIDE_PX = 2048  # This is 300 dpi across most of a page.
MAX_ASPECT_RATIO = 8


def read_artwork(
    source: PathLike | ImageSource, mask: PathLike | ImageSource | None = None
) -> Artwork:
    """Read artwork, downscaled to at most `MAX_ARTWORK_SIDE_PX`.

    Args:
        mask: An image of the same size, white where the artwork is editable. By default, all of
            it is editable.
    """
    image = read_image(source, min_side_px=MAX_ARTWORK_SIDE_PX)
    if mask is None:
        mask_image = Image.new("L", (1, 1), 255)
    else:
        mask_image = read_mask(mask, read_image_size(source))
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise UserError(
            f"{source} is {image.width} x {image.height} pixels, which is too thin for a sticker.\n"
            f"Crop it to an aspect ratio of at most {MAX_ASPECT_RATIO}:1."
        )
    image.thumbnail((MAX_ARTWORK_SIDE_PX, MAX_ARTWORK_SIDE_PX), Image.Resampling.LANCZOS)
    pixels = np.array(image.convert("RGBA"))
    if pixels[..., 3].max() < 255 * CUT_ALPHA_THRESHOLD:
        raise UserError(
            f"{source} is transparent: no pixel has an alpha of {CUT_ALPHA_THRESHOLD} or more.\n"
            "Use artwork with an opaque region."
        )
    _fill_transparent_pixels(pixels)
    colors, alpha = to_tensor(Image.fromarray(pixels)).contiguous().split([3, 1], 1)
    artwork = Artwork(colors, alpha, to_tensor(mask_image.resize(image.size, Image.Resampling.BOX)))
    if not (artwork.mask * alpha).any():
        raise UserError(
            f"{format_option('mask', mask)} leaves no visible pixel of the artwork editable.\n"
            "Make the mask white where the patch may differ from the artwork."
        )
    return artwork


def _fill_transparent_pixels(pixels: NDArray[np.uint8]) -> None:
    """Give each pixel with alpha 0 the colour of the nearest visible pixel, in place.

    The colours that a file stores under alpha 0 must neither bleed in when the artwork is
    resized nor be copied to the outputs.
    """
    is_transparent = pixels[..., 3] == 0
    if is_transparent.any():
        nearest_indices = distance_transform_edt(
            is_transparent, return_distances=False, return_indices=True
        )
        pixels[..., :3] = pixels[..., :3][tuple(nearest_indices)]
