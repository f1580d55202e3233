"""Thumbnail hashes, which detect duplicate photos across file names, formats and sizes."""

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

THUMBNAIL_SIDE_PX = 16
MAX_DUPLICATE_DIFFERENCE = 3  # The largest difference of any sample, in 8-bit levels.


def compute_thumbnail_hash(image: Image.Image, side_px: int = THUMBNAIL_SIDE_PX) -> str:
    """Return the samples of a square, area-resampled thumbnail as a hexadecimal string.

    The hash is robust to re-encoding and resizing, but not to the camera motion between two
    hand-held photos. Compare hashes with `is_same_thumbnail`, not for equality.
    """
    thumbnail = cv2.resize(np.asarray(image), (side_px, side_px), interpolation=cv2.INTER_AREA)
    return thumbnail.tobytes().hex()


def compute_thumbnail_difference(first_hash: str, second_hash: str) -> NDArray[np.int_]:
    """Return the absolute difference of each sample, as a flat array of 8-bit levels."""
    return np.asarray(np.abs(_decode_samples(first_hash) - _decode_samples(second_hash)))


def is_same_thumbnail(first_hash: str, second_hash: str) -> bool:
    """Return whether two hashes of the same thumbnail size come from copies of one photo."""
    difference = compute_thumbnail_difference(first_hash, second_hash)
    return bool(difference.max() <= MAX_DUPLICATE_DIFFERENCE)


def _decode_samples(thumbnail_hash: str) -> NDArray[np.int_]:
    return np.frombuffer(bytes.fromhex(thumbnail_hash), np.uint8).astype(np.int_)
