"""Colour conversions and differences for NumPy arrays with values in [0, 1]."""

from collections.abc import Callable

import torch
from kornia.color import linear_rgb_to_rgb, rgb_to_linear_rgb
from skimage.color import deltaE_ciede2000, rgb2lab
from torch import Tensor

from physpatch.imaging.planar import Array

CLIPPING_THRESHOLD = 0.975  # A photo's sRGB value above this is treated as clipped.


def srgb_to_linear(srgb: Array) -> Array:
    return _apply_transfer_function(rgb_to_linear_rgb, srgb)


def linear_to_srgb(linear: Array) -> Array:
    return _apply_transfer_function(linear_rgb_to_rgb, linear)


def _apply_transfer_function(function: Callable[[Tensor], Tensor], values: Array) -> Array:
    """Apply an elementwise kornia `function`, which requires three channels, to any shape."""
    image = torch.tensor(values).reshape(1, 1, -1).expand(3, 1, -1)
    return function(image)[0].numpy().reshape(values.shape)


def compute_ciede2000(first: Array, second: Array) -> Array:
    """Return the CIEDE2000 differences between two `(..., 3)` arrays of sRGB colours."""
    differences: Array = deltaE_ciede2000(rgb2lab(first), rgb2lab(second))
    return differences
