"""The patch resampled to a working resolution, for matching against photos."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from PIL import Image

from physpatch.imaging.planar import Array, apply_gaussian_blur, resize_area

MIN_OPAQUE_FRACTION = 0.25  # Bounds the template size of artwork that is mostly transparent.
MIN_RELATIVE_ALPHA = 0.9  # A pixel is opaque above this fraction of the maximum alpha.
EROSION_DIVISOR = 24  # The mask is eroded by `side_px` divided by this.
# The erosion stays below this quantile of the distance to the edge, so that thin strokes survive.
MAX_EROSION_QUANTILE = 0.45
HIGH_PASS_DIVISOR = 8  # The high-pass sigma is the mask's equivalent side divided by this.


@dataclass(frozen=True)
class PatchTemplate:
    """A patch image and the mask of its interior.

    Attributes:
        colors: `(H, W, 3)` float32 RGB in [0, 1].
        mask: `(H, W)` bool. It is eroded, so it excludes the pixels along the cut line.
    """

    colors: Array
    mask: Array

    @classmethod
    def from_image(cls, patch: Image.Image, side_px: int) -> Self:
        """Resize an RGBA `patch` to about `side_px ** 2` opaque pixels."""
        opaque_fraction = max(np.asarray(patch)[..., 3].mean() / 255, MIN_OPAQUE_FRACTION)
        zoom = side_px / np.sqrt(opaque_fraction * patch.width * patch.height)
        size = round(zoom * patch.width), round(zoom * patch.height)
        rgba = resize_area(np.asarray(patch, np.float32) / 255, size)
        mask = _erode_alpha(rgba[..., 3], side_px // EROSION_DIVISOR)
        return cls(colors=rgba[..., :3].copy(), mask=mask)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""
        return self.mask.shape[1], self.mask.shape[0]

    def apply_masked_high_pass(self, image: Array) -> Array:
        """Subtract the shading from an `(H, W, 3)` image that has the template's size.

        The shading is estimated by normalised convolution over `mask`, so the background around
        the patch does not affect the result.
        """
        weights = self.mask[..., None].astype(np.float32)
        sigma_px = np.sqrt(self.mask.sum()) / HIGH_PASS_DIVISOR
        blurred_weights = apply_gaussian_blur(weights, sigma_px)[..., None]
        shading = apply_gaussian_blur(image * weights, sigma_px) / (blurred_weights + 1e-4)
        high_pass: Array = image - shading
        return high_pass


def _erode_alpha(alpha: Array, erosion_px: int) -> Array:
    """Return the opaque region of an `(H, W)` alpha channel, eroded by up to `erosion_px`."""
    is_opaque = (alpha > MIN_RELATIVE_ALPHA * alpha.max()).astype(np.uint8)
    edge_distances = cv2.distanceTransform(np.pad(is_opaque, 1), cv2.DIST_C, 3)[1:-1, 1:-1]
    max_erosion_px = np.quantile(edge_distances[is_opaque > 0], MAX_EROSION_QUANTILE) - 1
    mask: Array = edge_distances > min(erosion_px, max_erosion_px)
    return mask
