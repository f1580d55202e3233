"""The similarity of a patch to its artwork: the mean and worst SSIM, and mean CIEDE2000."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from skimage.color import deltaE_ciede2000, rgb2lab
from skimage.metrics import structural_similarity
from torch import Tensor

from physpatch.eot.printer import PrinterModel
from physpatch.imaging.artwork import resize_bicubic
from physpatch.imaging.conversion import composite_on_white, to_image, to_tensor
from physpatch.losses.perceptual import SSIM_WINDOW_PX, compute_ssim_map
from physpatch.schemas.runs import Similarity

WORST_QUANTILE = 0.05
# The size search allows the worst region this multiple of the mean dissimilarity (1 - SSIM).
MAX_WORST_ERROR_RATIO = 2
MEASUREMENT_SIZE = 64, 64  # approximately a patch's size in a classifier's input
MIN_PIXEL_WEIGHT = 1e-6  # keeps the weighted means defined for a transparent image
# As in scikit-image, the mean SSIM excludes a border of half a window.
BORDER_PX = SSIM_WINDOW_PX // 2
INTERIOR = np.s_[..., BORDER_PX:-BORDER_PX, BORDER_PX:-BORDER_PX]


def measure_similarity(
    patch: Image.Image, artwork: Image.Image, printer: PrinterModel | None = None
) -> Similarity:
    """Return the SSIM and mean CIEDE2000, weighted by alpha so that transparency is ignored.

    Args:
        printer: If given, its profile is applied to both images first.
    """
    patch_rgb = _prepare_image(patch, printer)
    artwork_rgb = _prepare_image(artwork, printer)
    alpha = artwork.convert("RGBA").getchannel("A").resize(MEASUREMENT_SIZE, Image.Resampling.BOX)
    weights = np.asarray(alpha) + MIN_PIXEL_WEIGHT
    _, ssim_map = structural_similarity(patch_rgb, artwork_rgb, channel_axis=2, full=True)
    color_errors = deltaE_ciede2000(rgb2lab(patch_rgb), rgb2lab(artwork_rgb))
    ssim_values, ssim_weights = ssim_map.mean(2)[INTERIOR], weights[INTERIOR]
    return Similarity(
        ssim=np.average(ssim_values, weights=ssim_weights),
        ssim_p5=np.quantile(
            ssim_values, WORST_QUANTILE, weights=ssim_weights, method="inverted_cdf"
        ),
        colour_error=np.average(color_errors, weights=weights),
    )


def estimate_ssim(
    patch_rgba: Tensor, artwork_rgba: Tensor, printer: PrinterModel
) -> tuple[Tensor, Tensor]:
    """Approximate `measure_similarity`'s `ssim` and `ssim_p5`, for `(1, 4, h, w)` tensors."""
    ssim_map = compute_ssim_map(
        _prepare_tensor(patch_rgba, printer), _prepare_tensor(artwork_rgba, printer)
    )
    alpha = resize_bicubic(artwork_rgba[:, 3:], MEASUREMENT_SIZE)
    weights = alpha.clamp_min(MIN_PIXEL_WEIGHT)[INTERIOR].flatten()
    values, order = ssim_map.mean(1)[INTERIOR].flatten().sort()
    weights = weights[order] / weights.sum()
    is_above_quantile = weights.cumsum(0) >= WORST_QUANTILE
    return (values * weights).sum(), values.where(is_above_quantile, 1).amin()


def compute_constrained_ssim(ssim: Tensor, ssim_p5: Tensor, limits_worst_region: bool) -> Tensor:
    """Return the highest `likeness` that a patch meets.

    Args:
        limits_worst_region: Whether `ssim_p5` counts too. It meets a `likeness` of 0.75 at 0.5.
    """
    return ssim.minimum(1 - (1 - ssim_p5) / MAX_WORST_ERROR_RATIO) if limits_worst_region else ssim


def _prepare_image(image: Image.Image, printer: PrinterModel | None) -> NDArray[np.uint8]:
    image = composite_on_white(image).resize(MEASUREMENT_SIZE, Image.Resampling.LANCZOS)
    if printer and printer.lut is not None:
        image = to_image(printer.apply_profile(to_tensor(image).to(printer.lut.device)))
    return np.asarray(image)


def _prepare_tensor(rgba: Tensor, printer: PrinterModel) -> Tensor:
    composite = 1 + (rgba[:, :3] - 1) * rgba[:, 3:]  # alpha compositing on white
    return printer.apply_profile(resize_bicubic(composite, MEASUREMENT_SIZE).clamp(0, 1))
