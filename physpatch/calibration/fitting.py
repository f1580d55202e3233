"""Fitting a printer profile to chart measurements, and validating it on the held-out cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import RBFInterpolator

from physpatch.calibration.color import compute_ciede2000, linear_to_srgb
from physpatch.calibration.illumination import estimate_white_point
from physpatch.calibration.measurement import ChartMeasurement
from physpatch.eot.printer import apply_lut
from physpatch.imaging.planar import Array
from physpatch.printing.chart import CELL_COLORS, IS_HELD_OUT_CELL
from physpatch.schemas.profiles import LUT_INPUT_COLORS, ChartPhoto, PrinterProfile, ProfileFit

SPLINE_SMOOTHING = 1e-3


@dataclass(frozen=True)
class HeldOutCells:
    """The `(N, 3)` sRGB colours of the cells that are excluded from the fit."""

    input_rgb: Array
    predicted_rgb: Array
    measured_rgb: Array

    def compute_errors(self) -> Array:
        """Return the `(N,)` CIEDE2000 errors of the profile's predictions."""
        return compute_ciede2000(self.predicted_rgb, self.measured_rgb)


def fit_profile(
    measurements: Sequence[ChartMeasurement], photos: list[ChartPhoto]
) -> tuple[PrinterProfile, HeldOutCells]:
    """Fit a LUT to the mean of `measurements`.

    Args:
        photos: Every input photo, including the rejected ones, for `ProfileFit.photos`.
    """
    cells_by_photo = np.ma.masked_invalid([measurement.cells for measurement in measurements])
    mean_cells = cells_by_photo.mean(0).filled(np.nan)
    white_point = estimate_white_point(mean_cells)
    input_rgb = CELL_COLORS / 255
    measured_rgb = linear_to_srgb(mean_cells / white_point)

    paper_rgb = np.median([measurement.paper_rgb for measurement in measurements], 0)
    profile = PrinterProfile.from_table(
        np.stack([_fit_channel(input_rgb, channel) for channel in measured_rgb.T], 1),
        source="chart",
        paper=tuple((paper_rgb / max(paper_rgb.max(), 1)).round(4)),
        spread=_compute_spread(cells_by_photo.filled(np.nan) / white_point),
        blur=round(np.mean([measurement.blur_fraction for measurement in measurements]), 6),
        blur_mm=round(np.mean([measurement.blur_mm for measurement in measurements]), 2),
    )

    is_test_cell = IS_HELD_OUT_CELL & np.isfinite(measured_rgb).all(1)
    held_out = HeldOutCells(
        input_rgb=input_rgb[is_test_cell],
        predicted_rgb=apply_lut(input_rgb[is_test_cell], profile),
        measured_rgb=measured_rgb[is_test_cell].clip(0, 1),
    )
    errors = held_out.compute_errors()
    unprofiled_errors = compute_ciede2000(held_out.input_rgb, held_out.measured_rgb)
    fit = ProfileFit(
        photos=photos,
        withheld_cells=len(errors),
        mean_error=round(errors.mean(), 2),
        worst_error=round(errors.max(), 2),
        mean_error_unprofiled=round(unprofiled_errors.mean(), 2),
    )
    return profile.model_copy(update={"fit": fit}), held_out


def _fit_channel(input_rgb: Array, measured_values: Array) -> Array:
    """Fit a thin-plate spline to one channel, and evaluate it at `LUT_INPUT_COLORS`."""
    is_white = (input_rgb == 1).all(1)
    is_training_cell = ~IS_HELD_OUT_CELL & np.isfinite(measured_values) & ~is_white
    # White maps exactly to the paper by definition, even if it is clipped in every photo.
    points = np.concatenate([input_rgb[is_training_cell], [[1, 1, 1]]])
    values = np.append(measured_values[is_training_cell], 1)
    smoothing = np.append(np.full(is_training_cell.sum(), SPLINE_SMOOTHING), 0)
    table_values: Array = RBFInterpolator(points, values, smoothing=smoothing)(LUT_INPUT_COLORS)
    return table_values


def _compute_spread(linear_cells: Array) -> float:
    """Return the mean sRGB standard deviation between photos of `(photos, N, 3)` linear cells.

    The result is 0 if no cell was measured twice.
    """
    deviations = np.ma.masked_invalid(linear_to_srgb(linear_cells)).std(0, ddof=1).filled(np.nan)
    return float(round(np.nanmean(deviations), 4)) if np.isfinite(deviations).any() else 0
