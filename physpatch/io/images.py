"""Decoding of image files and masks to upright 8-bit sRGB."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from physpatch.errors import UserError, wrap_errors
from physpatch.io.color_management import convert_to_srgb, read_color_primaries
from physpatch.io.files import PathLike
from physpatch.io.global_state import MAX_IMAGE_PIXELS, PIXEL_LIMIT_OVERRIDE
from physpatch.io.sources import InMemoryImage, SourceLike

log = logging.getLogger(__name__)

# Pillow supports many more formats, and decodes some of them by running an external program.
ALLOWED_FORMATS = "JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM"
TRANSPOSING_ORIENTATIONS = 5, 6, 7, 8  # These EXIF orientations swap the width and the height.
MASK_THRESHOLD = 128  # A mask selects the pixels that have at least this grey level.


def read_image(source: SourceLike, *, min_side_px: int | None = None) -> Image.Image:
    """Return an image as a viewer displays it: upright, in 8-bit sRGB, and without metadata.

    The mode is RGBA if the image has alpha, and RGB otherwise. The caller may modify the result.

    Args:
        source: A path or an in-memory image.
        min_side_px: Allow a JPEG to be decoded faster at a reduced size, with a short side of at
            least this length.
    """
    if isinstance(source, InMemoryImage):
        return source.image.copy()
    hint = (
        "Use a complete JPEG, PNG, WebP, HEIC or AVIF file of at most "
        f"{MAX_IMAGE_PIXELS // 10**6} megapixels."
    )
    with wrap_errors(f"Cannot read {source}", hint), _open_image(source) as image:
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise ValueError(f"it is {image.width} x {image.height} pixels")
        # For a HEIC file, `draft` would select the embedded thumbnail.
        if min_side_px and image.format in ("JPEG", "MPO"):
            image.draft(None, (min_side_px, min_side_px))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "CMYK" and not image.info.get("icc_profile"):
            log.warning(
                "%s is CMYK with no ICC profile, so its colours are approximate.", Path(source).name
            )
        return convert_to_srgb(image, str(source), read_color_primaries(image, source))


def read_image_size(source: SourceLike) -> tuple[int, int]:
    """Return the upright `(width, height)` at full resolution, reading only the file's header."""
    if isinstance(source, InMemoryImage):
        return source.image.size
    with _open_image(source) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        # Pillow has already applied the orientation to the size of a TIFF.
        if orientation in TRANSPOSING_ORIENTATIONS and image.format != "TIFF":
            return image.height, image.width
        return image.size


def read_mask(source: SourceLike, size: tuple[int, int] | None = None) -> Image.Image:
    """Return a greyscale mask in which white is selected, and black or transparent is not.

    Args:
        source: A path or an in-memory image.
        size: The `(width, height)` of the image that the mask applies to, which it must match.
    """
    rgba = read_image(source).convert("RGBA")
    if size and rgba.size != size:
        raise UserError(
            f"The mask {source} is {rgba.width} x {rgba.height} pixels, but its image is "
            f"{size[0]} x {size[1]}.\nMake the mask the same size as the image."
        )
    mask = Image.alpha_composite(Image.new("RGBA", rgba.size, "black"), rgba).convert("L")
    if np.asarray(mask).max() < MASK_THRESHOLD:
        raise UserError(
            f"The mask {source} has no white pixels, so it selects nothing.\n"
            "Paint the selected region white."
        )
    return mask


@contextmanager
def _open_image(path: PathLike) -> Iterator[Image.Image]:
    """Open a file in one of `ALLOWED_FORMATS` or in HEIF, without decoding its pixels."""
    with PIXEL_LIMIT_OVERRIDE:
        try:
            image = Image.open(path, formats=ALLOWED_FORMATS)
        except UnidentifiedImageError:
            try:
                # Registering the HEIF plugin would change `Image.open` for the whole process.
                image = pillow_heif.HeifImageFile(path)  # type: ignore[no-untyped-call]
            except SyntaxError:  # A Pillow plugin raises this for a file in another format.
                raise ValueError("it is not in a supported image format") from None
        with image:
            yield image
