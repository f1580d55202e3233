"""Adaptation of the EOT distribution and the printer profile to photos of a printed patch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from physpatch.calibration.color import CLIPPING_THRESHOLD
from physpatch.config import TransformRanges
from physpatch.eot.placements import compute_bounding_range, compute_pose_ranges
from physpatch.eot.printer import INK_PARAMETERS, PrinterModel, compute_profiled_ranges
from physpatch.evaluation.measurement import Observation
from physpatch.imaging.planar import Array
from physpatch.schemas.profiles import LUT_INPUT_COLORS, PrinterProfile
from physpatch.schemas.records import Footprint, Placement, Pose

# The ridge penalty per sample. It limits the correction of colours that the patch lacks.
RIDGE_PENALTY = 2e-4
OUTLIER_FRACTION = 0.03  # This fraction of the photos at each end does not widen a range.
MIN_CORRECTED_LEVEL = 0.01  # Keeps the divisor of the illumination gain positive.
# These are the limits that `TransformRanges` accepts.
EXPOSURE_LIMITS = 0.1, 3
BLUR_LIMITS_PX = 0, 10


def adapt_to_observations(
    observations: Sequence[Observation], ranges: TransformRanges, profile: PrinterProfile | None
) -> tuple[list[Placement], TransformRanges, PrinterProfile]:
    """Fit the simulation to photos of the printed patch, for the next optimisation round.

    Args:
        observations: The patch as measured in each photo.
        ranges: The previous round's EOT ranges.
        profile: The previous round's printer profile, if any.

    Returns:
        The placement in each photo, ranges that include those placements, and a profile that
        reproduces the measured colours.
    """
    weights = _fit_color_correction(observations)
    corrected_profile = _build_corrected_profile(profile, ranges, weights)
    placements = [_build_placement(observation, weights) for observation in observations]
    profiled_ranges = compute_profiled_ranges(corrected_profile, input_px=0)
    ink_ranges = {
        name: bounds for name, bounds in profiled_ranges.items() if name in INK_PARAMETERS
    }
    adapted_ranges = TransformRanges(**_widen_ranges(ranges, placements) | ink_ranges)
    return placements, adapted_ranges, corrected_profile


def _compute_color_features(rgb: Array) -> Array:
    """Return `(N, 6)` features of `(N, 3)` colours: a quadratic in grey, and linear in chroma."""
    gray = rgb.mean(1, keepdims=True) - 0.5
    return np.concatenate([np.ones_like(gray), gray, gray**2, rgb - 0.5 - gray], 1)


def _apply_color_correction(rgb: Array, weights: Array) -> Array:
    corrected_rgb: Array = rgb + _compute_color_features(rgb) @ weights
    return corrected_rgb


def _fit_color_correction(observations: Sequence[Observation]) -> Array:
    """Return `(6, 3)` ridge regression weights for the measured minus the predicted colour.

    Each photo's exposure is divided out, and clipped samples are ignored.
    """
    feature_blocks, residual_blocks = [], []
    for observation in observations:
        is_unclipped = observation.measured_rgb.max(1) < CLIPPING_THRESHOLD
        predicted_rgb = observation.predicted_rgb[is_unclipped]
        measured_rgb = observation.measured_rgb[is_unclipped] / observation.measurement.exposure
        feature_blocks.append(_compute_color_features(predicted_rgb))
        residual_blocks.append(measured_rgb - predicted_rgb)
    features, residuals = np.concatenate(feature_blocks), np.concatenate(residual_blocks)
    penalty = RIDGE_PENALTY * (len(features) + 1) * np.eye(features.shape[1])
    return np.linalg.solve(features.T @ features + penalty, features.T @ residuals)


def _build_corrected_profile(
    profile: PrinterProfile | None, ranges: TransformRanges, weights: Array
) -> PrinterProfile:
    """Tabulate the previous round's median print, followed by the colour correction."""
    input_colors = torch.from_numpy(LUT_INPUT_COLORS.T).float()[None, :, :, None]
    printed_colors = PrinterModel(profile).simulate_median_print(input_colors, ranges)
    table_rgb = _apply_color_correction(printed_colors[0, :, :, 0].T.numpy(), weights)
    return PrinterProfile.from_table(table_rgb, source="sticker", paper=(1, 1, 1))


def _build_placement(observation: Observation, weights: Array) -> Placement:
    """Return the measured pose, with the gain that the colour correction leaves unexplained."""
    measurement = observation.measurement
    corrected_rgb = _apply_color_correction(observation.predicted_rgb, weights)
    corrected_rgb = corrected_rgb.clip(MIN_CORRECTED_LEVEL, 1)
    illumination = observation.measured_rgb.mean(0) / corrected_rgb.mean(0)
    footprint = Footprint(
        corners=observation.outline.tolist(),
        aspect=observation.aspect,
        bend_deg=measurement.bend_deg,
    )
    return Placement(
        **measurement.model_dump(include=set(Pose.model_fields)),
        light=illumination.round(3).tolist(),
        blur_px=measurement.blur_px,
        footprint=footprint,
    )


def _widen_ranges(ranges: TransformRanges, placements: Sequence[Placement]) -> dict[str, Any]:
    """Return the union of `ranges` and the measured ranges, as earlier photos remain in use."""
    gains = [np.mean(placement.light or 1) for placement in placements]
    gain_bounds = np.quantile(gains, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION])
    blurs_px = [placement.blur_px for placement in placements]
    max_blur_px = np.quantile(blurs_px, 1 - OUTLIER_FRACTION)
    measured_ranges = compute_pose_ranges(placements) | {
        "exposure": compute_bounding_range(gain_bounds, gain_bounds, *EXPOSURE_LIMITS),
        "blur_px": compute_bounding_range(0, max_blur_px, *BLUR_LIMITS_PX),
    }
    widened_ranges = dict(ranges) | {"region": ranges.bounding_region, "digital": False}
    for name, measured_bounds in measured_ranges.items():
        # The first half of the bounds holds the minima: one for a range, and two for a region.
        bounds = np.reshape([measured_bounds, widened_ranges[name]], (2, 2, -1))
        widened_ranges[name] = *bounds[:, 0].min(0).tolist(), *bounds[:, 1].max(0).tolist()
    return widened_ranges
