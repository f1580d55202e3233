"""Distortion metrics between a saved adversarial image and its clean image."""

from collections.abc import Collection
from functools import cache
from typing import Any, get_args

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from physpatch.config import MetricName
from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.imaging.conversion import to_tensor
from physpatch.rng import preserve_rng_state

MAX_TRANSPORT_SIDE_PX = 32  # Exact optimal transport is too slow for larger images.
MIN_PIXEL_MASS = 1e-9  # This lets a black image be normalised to a distribution.
MIN_TRANSPORTED_MASS = 1e-12


def measure_distortion(
    image: Image.Image, clean_image: Image.Image, extra_metrics: Collection[str] = ()
) -> dict[str, float]:
    """Return the linf, l2 and l1 distances on a scale of 0 to 1, the PSNR and the SSIM.

    The PSNR is omitted for identical images, for which it is infinite.

    Args:
        extra_metrics: Any of "lpips" and "wasserstein", to measure in addition.
    """
    pixels = np.asarray(image)
    clean_pixels = np.asarray(clean_image)
    delta = np.abs(pixels.astype(float) - clean_pixels) / 255
    metrics = {"linf": delta.max(), "l2": np.linalg.norm(delta), "l1": delta.sum()}
    if delta.any():
        metrics["psnr"] = peak_signal_noise_ratio(clean_pixels, pixels)
    metrics["ssim"] = structural_similarity(pixels, clean_pixels, channel_axis=2)
    if "lpips" in extra_metrics:
        network = load_lpips_network()
        metrics["lpips"] = network(to_tensor(image), to_tensor(clean_image), normalize=True).item()
    if "wasserstein" in extra_metrics:
        metrics["wasserstein"] = compute_wasserstein_distance(image, clean_image)
    return {name: float(value) for name, value in metrics.items()}


def validate_metrics(extra_metrics: Collection[str]) -> None:
    """Raise `UserError` for an unknown or unavailable metric before any attack runs."""
    if unknown_metrics := set(extra_metrics) - set(get_args(MetricName)):
        raise UserError(
            f"{format_option('metrics', min(unknown_metrics), flag='--metric')} is not a known "
            "metric.\nUse lpips or wasserstein."
        )
    if "lpips" in extra_metrics:
        hint = (
            'In the physpatch checkout, run: pip install ".[compare]". '
            "The first use also needs network access."
        )
        with wrap_errors("Cannot load LPIPS", hint):
            load_lpips_network()


@cache
@preserve_rng_state()
def load_lpips_network() -> Any:
    import lpips

    return lpips.LPIPS(verbose=False).requires_grad_(False)


def compute_wasserstein_distance(first: Image.Image, second: Image.Image) -> float:
    """Return the earth mover's distance between the images' luminance, in image widths."""
    width = min(first.width, MAX_TRANSPORT_SIDE_PX)
    height = min(first.height, MAX_TRANSPORT_SIDE_PX)
    first_mass = _to_mass_distribution(first, (width, height))
    second_mass = _to_mass_distribution(second, (width, height))
    # Mass that both images have at a pixel does not move, so only the difference is transported.
    excess_mass = (first_mass - second_mass).ravel()
    transported_mass = excess_mass.clip(0).sum()
    if transported_mass < MIN_TRANSPORTED_MASS:
        return 0.0
    positions = np.indices((height, width)).reshape(2, -1).T / width

    def build_signature(mass: NDArray[np.float64]) -> NDArray[np.float32]:
        """Return a row of weight, y and x for each positive `mass`, as `cv2.EMD` requires."""
        return np.column_stack([mass / transported_mass, positions])[mass > 0].astype(np.float32)

    distance, _, _ = cv2.EMD(
        build_signature(excess_mass), build_signature(-excess_mass), cv2.DIST_L2
    )
    return float(transported_mass * distance)


def _to_mass_distribution(image: Image.Image, size: tuple[int, int]) -> NDArray[np.float64]:
    """Return the luminance of `image`, resized to `size` and normalised to a sum of 1."""
    luminance = image.convert("F").resize(size, Image.Resampling.BOX)
    mass = np.asarray(luminance, np.float64) + MIN_PIXEL_MASS
    return mass / float(mass.sum())
