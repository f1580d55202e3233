"""Synthetic test images."""

import numpy as np
from PIL import Image


def make_noisy_image(color, size=(64, 48), seed=0):
    """Return an RGB image of `color`, with uniform noise of up to 12 levels.

    Args:
        size: Width and height in pixels.
    """
    width, height = size
    noise = np.random.default_rng(seed).integers(-12, 12, (height, width, 3))
    return Image.fromarray((noise + color).clip(0, 255).astype(np.uint8))
