"""The randomness of a defence, which is a function of each image's 8-bit pixels."""

import math

import torch
from torch import Tensor

from physpatch.rng import make_generator

HASH_MULTIPLIER = 0x45D9F3B  # It has 27 bits, so a product with a 32-bit value fits in an int64.
HASH_MASK = 2**32 - 1
UNIFORM_BIT_COUNT = 23  # With more, a float32 sample could round to 1, whose quantile is infinite.


def make_image_generators(images: Tensor, seed: int) -> list[torch.Generator]:
    """Return a CPU generator for each of `(B, 3, H, W)` images. This downloads the images."""
    pixels = _quantize_pixels(images).cpu().numpy()
    return [make_generator("defence", seed, data=image.tobytes()) for image in pixels]


def compute_hash_noise(images: Tensor) -> Tensor:
    """Return standard normal noise from a counter-based generator that each image's pixels seed.

    It needs no transfer and has no state.
    """
    pixels = _quantize_pixels(images).flatten(1)
    counters = _hash_integers(torch.arange(pixels.shape[1], device=images.device))
    seeds = _hash_integers(counters ^ pixels).sum(1, keepdim=True) & HASH_MASK
    bits = _hash_integers(counters ^ seeds) >> (32 - UNIFORM_BIT_COUNT)
    uniform: Tensor = (bits + 0.5) / 2 ** (UNIFORM_BIT_COUNT - 1) - 1
    return math.sqrt(2) * uniform.erfinv().view(images.shape)


def _quantize_pixels(images: Tensor) -> Tensor:
    return (255 * images.detach()).round().byte()


def _hash_integers(values: Tensor) -> Tensor:
    """Apply a bijective xorshift-multiply hash to 32-bit values that are stored as int64."""
    for _ in range(2):
        values = ((values >> 16) ^ values) * HASH_MULTIPLIER & HASH_MASK
    return (values >> 16) ^ values
