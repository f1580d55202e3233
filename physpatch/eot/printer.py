"""A differentiable model of a printer, and the EOT parameters that describe one print."""

from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from physpatch.config import Range, TransformRanges
from physpatch.eot.params import TransformParams, broadcast_param, make_median_params
from physpatch.schemas.profiles import LUT_SIZE, PrinterProfile

INK_PARAMETERS = tuple(name for name in TransformRanges.model_fields if name.startswith("ink_"))
# These depend on the printer and the phone, so they are equal in every view of one print.
PRINT_PARAMETERS = (*INK_PARAMETERS, "contrast", "sharpening", "chroma_blur")

# The red-green and yellow-blue axes are unit vectors in RGB, orthogonal to grey and to each other.
OPPONENT_AXES = F.normalize(torch.tensor([[1.0, -1, 0], [1, 1, -2]]))
SHADOW_TOE_FRACTION = 0.8  # Tones below this fraction of `ink_black` are compressed.
SHADOW_SLOPE = 0.1  # This is the slope of the tone curve for those tones.
MIN_TONE = 1e-4  # This keeps the gradient finite at black when gamma is below 1.

# A photographed paper white also reflects the room's light and the camera's exposure, so it is
# raised to a minimum level and then shrunk towards a prior.
MIN_PAPER_LEVEL = 0.7
PRIOR_PAPER_LEVEL = 0.96
PRIOR_PAPER_WEIGHT = 0.3

# The drift between prints is modelled as `MIN_DRIFT + DRIFT_PER_SPREAD * profile.spread`.
MIN_DRIFT = 0.06
DRIFT_PER_SPREAD = 3
MAX_DRIFT = 0.3
BLUR_SAFETY_FACTOR = 1.5
MAX_BLUR_PX = 10

CALIBRATED_RANGE_FRACTION = 0.2  # This much of each generic range remains after calibration.
GLARE_SKEW_EXPONENT = 3  # Glare is strong only near the specular angle, so most views have little.


class PrintTensors(NamedTuple):
    """The ink effects in each view. All but `chroma_matrix` broadcast over `(B, 3, h, w)`."""

    chroma_matrix: Tensor  # (B, 3, 3), from RGB to its scaled chroma
    dullness: Tensor
    black: Tensor
    white: Tensor
    gamma: Tensor
    tint: Tensor


class PrinterModel(nn.Module):
    """Maps input colours to printed colours: an optional profile, then parametric ink effects."""

    lut: Tensor | None

    def __init__(self, profile: PrinterProfile | None) -> None:
        super().__init__()
        lut = None if profile is None else _build_lut(profile) * _estimate_paper_white(profile)
        self.register_buffer("lut", lut, persistent=False)

    def apply_profile(self, colors: Tensor) -> Tensor:
        """Map `(B, 3, H, W)` colours through the profile alone, or return them if there is none."""
        return colors if self.lut is None else _interpolate_lut(self.lut, colors)

    def simulate_print(self, colors: Tensor, ink: PrintTensors) -> Tensor:
        """Return the `(B, 3, H, W)` prints of `(1 or B, 3, H, W)` colours."""
        colors = _compress_gamut(self.apply_profile(colors), ink)
        return _apply_tone_response(colors, ink) + ink.tint

    def simulate_median_print(self, colors: Tensor, ranges: TransformRanges) -> Tensor:
        """Return the `(1, 3, H, W)` print at the midpoint of every range."""
        return self.simulate_print(colors, prepare_print(make_median_params(ranges)))


def prepare_print(params: TransformParams) -> PrintTensors:
    axis_gains = torch.stack([params.ink_red_green, params.ink_yellow_blue], 1)
    return PrintTensors(
        chroma_matrix=OPPONENT_AXES.T * axis_gains[:, None] @ OPPONENT_AXES,
        dullness=broadcast_param(params.ink_dullness),
        black=broadcast_param(params.ink_black),
        white=broadcast_param(params.ink_white),
        gamma=broadcast_param(params.ink_gamma),
        tint=broadcast_param(params.ink_tint @ OPPONENT_AXES),
    )


def _compress_gamut(colors: Tensor, ink: PrintTensors) -> Tensor:
    """Scale the chroma of `(1 or B, 3, H, W)` colours on each opponent axis, and soft-limit it."""
    gray = colors.mean(1, keepdim=True)
    chroma = (ink.chroma_matrix.to(colors) @ colors.flatten(2)).view(-1, *colors.shape[1:])
    squared_chroma = chroma.square().mean(1, keepdim=True)
    return gray + chroma * (1 + ink.dullness.square() * squared_chroma).rsqrt()


def _apply_tone_response(colors: Tensor, ink: PrintTensors) -> Tensor:
    """Map `(B, 3, H, W)` tones to the range from `ink.black` to `ink.white`, with `ink.gamma`."""
    # A print loses most detail darker than its black level, so the optimiser must not rely on it.
    toe = SHADOW_TOE_FRACTION * ink.black
    tones = torch.maximum((colors - toe) / (1 - toe), SHADOW_SLOPE * colors)
    return ink.black + (ink.white - ink.black) * tones.clamp_min(MIN_TONE) ** ink.gamma


def apply_lut(colors: NDArray[Any], profile: PrinterProfile) -> NDArray[Any]:
    """Return `(..., 3)` colours as `profile` prints them, relative to paper white."""
    image = torch.from_numpy(colors.astype(np.float32)).reshape(1, -1, 1, 3).permute(0, 3, 1, 2)
    printed_image = _interpolate_lut(_build_lut(profile), image)
    return printed_image.permute(0, 2, 3, 1).reshape(colors.shape).numpy()


def _build_lut(profile: PrinterProfile) -> Tensor:
    """Return the table as a `(1, 3, R, G, B)` volume."""
    return torch.tensor(profile.table).T.reshape(1, 3, LUT_SIZE, LUT_SIZE, LUT_SIZE)


def _estimate_paper_white(profile: PrinterProfile) -> Tensor:
    """Return the paper's colour as a `(1, 3, 1, 1, 1)` gain on the LUT."""
    paper = torch.tensor(profile.paper).reshape(1, 3, 1, 1, 1)
    if profile.source != "chart":
        return paper
    gain = max(MIN_PAPER_LEVEL / float(paper.max() + 1e-6), 1)
    return torch.lerp(paper * gain, torch.tensor(PRIOR_PAPER_LEVEL), PRIOR_PAPER_WEIGHT)


def _interpolate_lut(lut: Tensor, colors: Tensor) -> Tensor:
    """Look up `(B, 3, H, W)` colours in `lut` by trilinear interpolation."""
    # The coordinates of `grid_sample` start with the volume's last axis, which is blue.
    grid = (2 * colors.flip(1) - 1).permute(0, 2, 3, 1)[:, None]
    luts = lut.to(colors).expand(len(colors), -1, -1, -1, -1)
    return F.grid_sample(luts, grid, padding_mode="border", align_corners=True)[:, :, 0]


def compute_profiled_ranges(profile: PrinterProfile, input_px: int) -> dict[str, Any]:
    """Return the `TransformRanges` fields for a profiled printer, where only drift remains.

    Args:
        input_px: The side to which the model resizes a photo, which converts `profile.blur`.
    """
    drift = round(min(MIN_DRIFT + DRIFT_PER_SPREAD * profile.spread, MAX_DRIFT), 2)
    chroma_gain_range = (round(1 - 1.5 * drift, 2), 1.05)
    measured_blur_px = round(BLUR_SAFETY_FACTOR * profile.blur * input_px, 1)
    max_blur_px = max(TransformRanges().blur_px[1], measured_blur_px)
    return {
        "ink_black": (0, round(drift / 3, 3)),
        "ink_white": (0.98, 1),
        "ink_gamma": (round(1 - drift, 2), round(1 + drift, 2)),
        "ink_dullness": (0, 0.6),
        "ink_red_green": chroma_gain_range,
        "ink_yellow_blue": chroma_gain_range,
        "ink_tint": (-0.01, 0.01),
        "contrast": (0.9, 1.05),
        "glare": (0, 0.04),
        "blur_px": (0, min(max_blur_px, MAX_BLUR_PX)),
    }


def compute_calibrated_ranges() -> dict[str, Range]:
    """Return the print ranges of an attacker who has calibrated a median printer and phone."""
    generic_ranges = TransformRanges()
    calibrated_ranges = {}
    for name in PRINT_PARAMETERS:
        low, high = getattr(generic_ranges, name)
        midpoint = fmean((low, high))
        radius = CALIBRATED_RANGE_FRACTION * (high - low) / 2
        calibrated_ranges[name] = (round(midpoint - radius, 3), round(midpoint + radius, 3))
    return calibrated_ranges


def replace_print(params: TransformParams, source: TransformParams) -> TransformParams:
    """Return `params` with the `PRINT_PARAMETERS` of the single view `source`."""
    print_params = {
        name: getattr(source, name).expand_as(getattr(params, name)) for name in PRINT_PARAMETERS
    }
    return replace(params, **print_params)


def use_typical_print(params: TransformParams, ranges: TransformRanges) -> TransformParams:
    """Return `params` for scoring: with the median print, and with glare skewed towards zero.

    Training draws a new print for every view, so that the patch is robust to any printer. A rate
    measured that way would underestimate the attack success rate of one typical print.
    """
    low, high = ranges.glare
    quantiles = ((params.glare - low) / max(high - low, 1e-9)).clamp(0, 1)
    params = replace(params, glare=low + (high - low) * quantiles**GLARE_SKEW_EXPONENT)
    return replace_print(params, make_median_params(ranges))
