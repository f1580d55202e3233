"""Planar geometry and filters on NumPy images: homographies, rectification, blur estimation.

Coordinates are pixels, with x to the right, y down, and (0, 0) at the outer corner of the top left
pixel. A quadrilateral is `(4, 2)` corners, clockwise from its top left. Sizes are (width, height).
"""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from physpatch.imaging.fiducials import Points

Array = NDArray[Any]

MAX_SUPERSAMPLING = 8
MIN_GAUSSIAN_SIGMA_PX = 0.1  # OpenCV rejects a sigma of 0 when it derives the kernel size.
MIN_ESTIMATED_SIGMA_PX = 0.2
SIGMA_TOLERANCE_PX = 0.05


def make_rectangle(width: float, height: float) -> Points:
    """Return the corners of an axis-aligned rectangle with its top left at the origin."""
    return np.array([[0, 0], [width, 0], [width, height], [0, height]], dtype=np.float64)


def compute_homography(source: Points, target: Points) -> Array:
    """Return the `(3, 3)` homography that maps the quadrilateral `source` to `target`."""
    return cv2.getPerspectiveTransform(source.astype(np.float32), target.astype(np.float32))


def apply_homography(points: Points, homography: Array) -> Points:
    """Map `(N, 2)` points through a `(3, 3)` homography."""
    return np.asarray(cv2.perspectiveTransform(points[None], homography)[0], np.float64)


def scale_quadrilateral(corners: Points, x_factor: float, y_factor: float) -> Points:
    """Scale a projected rectangle about its centre, in its own plane."""
    unit_square = make_rectangle(1, 1) - 0.5
    homography = compute_homography(unit_square, corners)
    return apply_homography(unit_square * (x_factor, y_factor), homography)


def compute_edge_lengths(corners: Points) -> Array:
    """Return the lengths of the top, right, bottom and left edges."""
    lengths: Array = np.linalg.norm(np.roll(corners, -1, 0) - corners, axis=1)
    return lengths


def resize_area(pixels: Array, size: tuple[int, int]) -> Array:
    """Resize by area averaging, which antialiases when downscaling."""
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def rectify_quadrilateral(pixels: Array, corners: Points, size: tuple[int, int]) -> Array:
    """Warp the region within `corners` to a fronto-parallel image of `size`.

    Supersampling prevents aliasing. Beyond the border of `pixels`, edge pixels are replicated.
    """
    downscale_factor = (compute_edge_lengths(corners) / np.tile(size, 2)).max()
    supersampling = min(math.ceil(downscale_factor), MAX_SUPERSAMPLING)
    warp_size = (size[0] * supersampling, size[1] * supersampling)
    # OpenCV puts (0, 0) at the centre of the first pixel, so both sides shift by 0.5.
    homography = compute_homography(corners - 0.5, make_rectangle(*warp_size) - 0.5)
    warped = cv2.warpPerspective(pixels, homography, warp_size, borderMode=cv2.BORDER_REPLICATE)
    return resize_area(warped, size)


def apply_gaussian_blur(pixels: Array, sigma_px: float) -> Array:
    sigma_px = max(sigma_px, MIN_GAUSSIAN_SIGMA_PX)
    return cv2.GaussianBlur(pixels, (0, 0), sigma_px, borderType=cv2.BORDER_REPLICATE)


def apply_high_pass(pixels: Array, sigma_px: float) -> Array:
    """Subtract a Gaussian blur from `pixels`, which removes smooth shading."""
    residual: Array = pixels - apply_gaussian_blur(pixels, sigma_px)
    return residual


def compute_correlation(first: Array, second: Array) -> float:
    """Return the normalised cross-correlation of two arrays, each centred along axis 0."""
    first = first - first.mean(0)
    second = second - second.mean(0)
    return float((first * second).sum() / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))


def estimate_blur_sigma(
    reference: Array, observed: Array, mask: Array, max_sigma_px: float
) -> float:
    """Return the Gaussian sigma, in pixels, that best correlates `reference` with `observed`.

    Args:
        reference: The sharp image.
        observed: The blurred image, aligned with `reference`.
        mask: The `(H, W)` boolean mask of the pixels to compare.
        max_sigma_px: The upper bound of the estimate, and the sigma of the high-pass filter.
    """
    reference_detail = apply_high_pass(reference, max_sigma_px)
    observed_detail = apply_high_pass(observed, max_sigma_px)[mask]

    def compute_loss(sigma_px: float) -> float:
        blurred_detail = apply_gaussian_blur(reference_detail, sigma_px)[mask]
        return -compute_correlation(blurred_detail, observed_detail)

    result = minimize_scalar(
        compute_loss,
        bounds=(MIN_ESTIMATED_SIGMA_PX, max_sigma_px),
        options={"xatol": SIGMA_TOLERANCE_PX},
    )
    return float(result.x)
