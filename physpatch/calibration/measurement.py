"""Measuring the chart's cells in one photo, and rejecting a photo that is unusable."""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import cv2
import numpy as np
from PIL import Image
from scipy.ndimage import median_filter

from physpatch.calibration.color import CLIPPING_THRESHOLD, linear_to_srgb, srgb_to_linear
from physpatch.calibration.illumination import (
    estimate_illumination,
    estimate_white_point,
    fit_robust_regression,
)
from physpatch.imaging.fiducials import Points, detect_fiducials
from physpatch.imaging.planar import (
    Array,
    apply_gaussian_blur,
    apply_homography,
    estimate_blur_sigma,
    make_rectangle,
    rectify_quadrilateral,
)
from physpatch.printing.chart import (
    CELL_COLORS,
    CELL_MM,
    CELL_POSITIONS,
    COLUMN_COUNT,
    FIDUCIAL_CENTERS,
    FIDUCIAL_MM,
    GRAY_LEVELS,
    IS_GRAY_CELL,
    ROW_COUNT,
)

PHOTO_SHORT_SIDE_PX = 1600  # Photos are best downscaled to this before `measure_chart`.
CELL_PX = 30
CELL_INSET_PX = 9  # This border of each rectified cell is excluded from its mean.
# This indexes a `(ROW_COUNT, COLUMN_COUNT)` grid in the order of `CELL_POSITIONS`.
CELL_INDICES = (CELL_POSITIONS[:, 1], CELL_POSITIONS[:, 0])

MIN_FIDUCIAL_COUNT = 4
MAX_SPURIOUS_FIDUCIALS = 2
MAX_REPROJECTION_ERROR_CELLS = 0.3

MAX_BLUR_MM = 1.15
# These configure the no-reference blur test, for a photo in which the chart was not localised.
MIN_BLUR_TEST_SIDE_PX = 400
DENOISE_SIGMA_PX = 0.7
EDGE_QUANTILE = 0.999
MAX_EDGE_RETENTION = 0.72

MAX_CLIPPED_GRAY_FRACTION = 0.6  # This applies to the cells of the second darkest grey level.
MAX_BLACK_LEVEL = 0.6  # If even the darkest cells exceed this in a clipped photo, it is glare.
MIN_WHITE_LEVEL = 0.2
BLACK_QUANTILE = 0.02
WHITE_QUANTILE = 0.95

RESPONSE_DEGREE = 4
RESIDUAL_SCALE = 0.03
# These limit the sRGB residual of a 3 x 3 neighbourhood of cells, and of a single cell.
MAX_NEIGHBORHOOD_RESIDUAL = 0.04
MAX_CELL_RESIDUAL = 0.2
MAX_CORRUPTED_CELLS = 8

# These distinguish glare from occlusion. The fractions are of the corrupted cells.
MIN_BRIGHTENED_FRACTION = 0.75
UNIFORM_COLOR_TOLERANCE = 0.06
MAX_UNIFORM_FRACTION = 0.6
MIN_SATURATED_FRACTION = 0.3

BLUR_MESSAGE = "the photo is blurred: hold the camera still and let it focus"
OCCLUSION_MESSAGE = "the chart is partly hidden, in a hard shadow or out of the frame"
GLARE_MESSAGE = "glare on the chart: turn off the flash, and move away from the reflection"
WRONG_CHART_MESSAGE = (
    "the photo has fiducials, but is not physpatch's chart: print `physpatch calibrate chart`"
)
NO_CHART_MESSAGE = "no chart detected: fill most of the frame with it"
NOT_PLANAR_MESSAGE = "the chart is not flat"
OVEREXPOSURE_MESSAGE = "the photo is overexposed: even the grey cells are clipped to white"
UNDEREXPOSURE_MESSAGE = "the photo is underexposed: it is too dark to measure colours"


class UnusablePhotoError(Exception):
    """The chart cannot be measured in a photo. The message states why."""


@dataclass(frozen=True)
class ChartMeasurement:
    """The measurements from one photo.

    Attributes:
        cells: `(N, 3)` linear RGB relative to the darkest grey level, or NaN where a cell is
            clipped or corrupted.
        paper_rgb: The sRGB colour of the paper, as photographed.
        blur_mm: The Gaussian sigma of the blur, in millimetres on the page.
        blur_fraction: That sigma, as a fraction of the photo's short side.
    """

    cells: Array
    paper_rgb: Array
    blur_mm: float
    blur_fraction: float


def measure_chart(photo: Image.Image) -> ChartMeasurement:
    """Localise and rectify the chart in an RGB `photo`, and apply flat-field correction.

    Raises:
        UnusablePhotoError: If the chart is absent, blurred, badly exposed, occluded or has glare.
    """
    corners, fiducial_count = _localize_chart(photo)
    rectified_size = (COLUMN_COUNT * CELL_PX, ROW_COUNT * CELL_PX)
    rectified_chart = rectify_quadrilateral(np.asarray(photo), corners, rectified_size) / 255
    cell_means = _average_cells(rectified_chart)
    blur_mm = _estimate_blur_px(rectified_chart, cell_means) * CELL_MM / CELL_PX
    if blur_mm > MAX_BLUR_MM:
        raise UnusablePhotoError(BLUR_MESSAGE)
    measured_rgb = cell_means[CELL_INDICES]
    is_clipped = measured_rgb > CLIPPING_THRESHOLD
    _validate_exposure(measured_rgb, is_clipped)

    linear_rgb = srgb_to_linear(measured_rgb)
    illumination = estimate_illumination(np.where(is_clipped, np.nan, linear_rgb))
    corrected_rgb = linear_rgb / illumination
    white_point = estimate_white_point(np.where(is_clipped, np.nan, corrected_rgb))

    residuals = _compute_residuals(linear_to_srgb(corrected_rgb / white_point), is_clipped)
    cell_errors = np.abs(residuals).mean(1)
    # Regression errors are spatially scattered, whereas glare and occlusion are contiguous.
    is_corrupted = _compute_neighborhood_medians(cell_errors) > MAX_NEIGHBORHOOD_RESIDUAL
    if is_corrupted.sum() > MAX_CORRUPTED_CELLS:
        is_glare = _is_glare(
            measured_rgb[is_corrupted],
            residuals[is_corrupted],
            is_clipped[is_corrupted],
            has_all_fiducials=fiducial_count == len(FIDUCIAL_CENTERS),
        )
        raise UnusablePhotoError(GLARE_MESSAGE if is_glare else OCCLUSION_MESSAGE)
    is_outlier = is_corrupted | (cell_errors > MAX_CELL_RESIDUAL)

    cell_area_px = cv2.contourArea(corners.astype(np.float32)) / (COLUMN_COUNT * ROW_COUNT)
    px_per_mm = np.sqrt(cell_area_px) / CELL_MM
    return ChartMeasurement(
        cells=np.where(is_clipped | is_outlier[:, None], np.nan, corrected_rgb),
        paper_rgb=linear_to_srgb(white_point * np.median(illumination, 0)),
        blur_mm=blur_mm,
        blur_fraction=blur_mm * px_per_mm / min(photo.size),
    )


def _localize_chart(photo: Image.Image) -> tuple[Points, int]:
    """Return the chart's corners in `photo`, and the number of its fiducials that were detected."""
    detections = detect_fiducials(photo)
    chart_ids = [fiducial_id for fiducial_id in detections if fiducial_id in FIDUCIAL_CENTERS]
    if len(detections) - len(chart_ids) > max(len(chart_ids), MAX_SPURIOUS_FIDUCIALS):
        raise UnusablePhotoError(WRONG_CHART_MESSAGE)
    if len(chart_ids) < MIN_FIDUCIAL_COUNT:
        if _is_blurred(photo):
            raise UnusablePhotoError(BLUR_MESSAGE)
        raise UnusablePhotoError(OCCLUSION_MESSAGE if chart_ids else NO_CHART_MESSAGE)

    fiducial_corners = (make_rectangle(1, 1) - 0.5) * FIDUCIAL_MM / CELL_MM
    chart_points = np.concatenate(
        [fiducial_corners + FIDUCIAL_CENTERS[fiducial_id] for fiducial_id in chart_ids]
    )
    photo_points = np.concatenate([detections[fiducial_id] for fiducial_id in chart_ids])
    homography, _ = cv2.findHomography(chart_points, photo_points)
    reprojected_points = apply_homography(photo_points, np.linalg.inv(homography))
    if np.abs(reprojected_points - chart_points).max() > MAX_REPROJECTION_ERROR_CELLS:
        raise UnusablePhotoError(BLUR_MESSAGE if _is_blurred(photo) else NOT_PLANAR_MESSAGE)

    cell_centers = apply_homography(CELL_POSITIONS + 0.5, homography)
    is_out_of_frame = ((cell_centers < 0) | (cell_centers > photo.size)).any(1)
    if is_out_of_frame.sum() > MAX_CORRUPTED_CELLS:
        raise UnusablePhotoError(OCCLUSION_MESSAGE)
    return apply_homography(make_rectangle(COLUMN_COUNT, ROW_COUNT), homography), len(chart_ids)


def _is_blurred(photo: Image.Image) -> bool:
    """Return whether further blur barely weakens the strongest edges, along either axis."""
    short_side_px = min(photo.size)
    if short_side_px <= MIN_BLUR_TEST_SIDE_PX:
        return False
    gray = apply_gaussian_blur(np.asarray(photo.convert("L"), np.float32), DENOISE_SIGMA_PX)
    reblurred_gray = apply_gaussian_blur(gray, short_side_px / MIN_BLUR_TEST_SIDE_PX)
    edge_retentions = [
        _compute_edge_strength(reblurred_gray, axis) / (_compute_edge_strength(gray, axis) + 1e-3)
        for axis in (0, 1)
    ]
    return max(edge_retentions) > MAX_EDGE_RETENTION


def _compute_edge_strength(gray: Array, axis: int) -> float:
    return float(np.quantile(np.abs(np.diff(gray, axis=axis)), EDGE_QUANTILE))


def _average_cells(rectified_chart: Array) -> Array:
    """Return the `(ROW_COUNT, COLUMN_COUNT, 3)` mean colour of each cell's interior."""
    tiles = rectified_chart.reshape(ROW_COUNT, CELL_PX, COLUMN_COUNT, CELL_PX, 3)
    interior = slice(CELL_INSET_PX, -CELL_INSET_PX)
    cell_means: Array = tiles[:, interior, :, interior].mean((1, 3))
    return cell_means


def _estimate_blur_px(rectified_chart: Array, cell_means: Array) -> float:
    """Return the blur sigma of the green channel, relative to a sharp rendering of `cell_means`."""
    is_cell = np.zeros((ROW_COUNT, COLUMN_COUNT), bool)
    is_cell[CELL_INDICES] = True
    reference = _upsample_cells(srgb_to_linear(cell_means[..., 1])).astype(np.float32)
    observed = srgb_to_linear(rectified_chart[..., 1]).astype(np.float32)
    return estimate_blur_sigma(reference, observed, _upsample_cells(is_cell), CELL_PX / 4)


def _upsample_cells(grid: Array) -> Array:
    return grid.repeat(CELL_PX, 0).repeat(CELL_PX, 1)


def _validate_exposure(measured_rgb: Array, is_clipped: Array) -> None:
    is_reference_gray = IS_GRAY_CELL & (CELL_COLORS[:, 0] == GRAY_LEVELS[1])
    if is_clipped[is_reference_gray].mean(0).max() > MAX_CLIPPED_GRAY_FRACTION:
        has_dark_cells = np.quantile(measured_rgb, BLACK_QUANTILE) < MAX_BLACK_LEVEL
        raise UnusablePhotoError(OVEREXPOSURE_MESSAGE if has_dark_cells else GLARE_MESSAGE)
    if np.quantile(measured_rgb, WHITE_QUANTILE) < MIN_WHITE_LEVEL:
        raise UnusablePhotoError(UNDEREXPOSURE_MESSAGE)


def _compute_residuals(measured_rgb: Array, is_clipped: Array) -> Array:
    """Return the `(N, 3)` residuals from a polynomial in each cell's input colour.

    The polynomial ignores the cell's position, so a local defect remains in the residuals.
    """
    # The constant column makes the products below include every lower-degree monomial.
    factors = np.concatenate([np.ones((len(CELL_COLORS), 1)), CELL_COLORS / 255 - 0.5], 1)
    monomials = combinations_with_replacement(range(factors.shape[1]), RESPONSE_DEGREE)
    design_matrix = np.stack([factors[:, monomial].prod(1) for monomial in monomials], 1)
    unclipped_rgb = np.where(is_clipped, np.nan, measured_rgb)
    coefficients = np.stack(
        [
            fit_robust_regression(design_matrix, channel, RESIDUAL_SCALE)
            for channel in unclipped_rgb.T
        ],
        1,
    )
    residuals: Array = measured_rgb - design_matrix @ coefficients
    # A clipped value is only a lower bound, so its negative residual is not an error.
    residuals[is_clipped] = residuals[is_clipped].clip(0)
    return residuals


def _compute_neighborhood_medians(values: Array) -> Array:
    """Return the median of the `(N,)` cell `values` in each cell's 3 x 3 neighbourhood."""
    grid = np.zeros((ROW_COUNT, COLUMN_COUNT))
    grid[CELL_INDICES] = values
    medians: Array = median_filter(grid, 3)[CELL_INDICES]
    return medians


def _is_glare(
    measured_rgb: Array, residuals: Array, is_clipped: Array, *, has_all_fiducials: bool
) -> bool:
    """Return whether corrupted cells, each a row of the arrays, show glare and not an occluder.

    Glare adds light. Unlike an occluder, it leaves the colours distinct unless it saturates them.
    """
    is_brightened = (residuals.mean(1) > 0).mean() > MIN_BRIGHTENED_FRACTION
    deviations = np.abs(measured_rgb - np.median(measured_rgb, 0)).max(1)
    has_distinct_colors = (deviations < UNIFORM_COLOR_TOLERANCE).mean() < MAX_UNIFORM_FRACTION
    is_saturated = has_all_fiducials and is_clipped.all(1).mean() > MIN_SATURATED_FRACTION
    return bool(is_brightened and (has_distinct_colors or is_saturated))
