"""Statistics of critical areas: for each restart, photo and view, the smallest successful area.

An area is a fraction of the square of the photo's short side.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import t as student_t

from physpatch.config import Range
from physpatch.imaging.artwork import Artwork
from physpatch.schemas.audits import AuditPhoto, Interval

Array = NDArray[np.float64]

AREA_DECIMALS = 5
# Stored areas are rounded, so a limit that is at least this fraction of an area reaches that area.
AREA_ROUNDING_FACTOR = 0.99
AREA_CONFIDENCE = 0.95
RATIO_CONFIDENCE = 0.99  # A gate tests many objects, and must rarely fail by chance.


class AreaRatio(NamedTuple):
    """An audit's required area over its baseline's."""

    mean: float  # of the restarts' geometric means
    interval: Interval  # around `mean`
    best: float  # of each audit's smallest area


def compute_patch_area(artwork: Artwork, scale: Range) -> float:
    """Return the area inside the artwork's cut line, at the midpoint of the `scale` range."""
    opaque_fraction = float(artwork.cut_out().alpha.mean())
    return round(fmean(scale) ** 2 * artwork.aspect * opaque_fraction, AREA_DECIMALS)


def stack_critical_areas(photos: Sequence[AuditPhoto], view_count: int | None = None) -> Array:
    """Return `(restarts, photos, views)` areas, which are infinite above the size limit."""
    areas = np.array(
        [[restart[:view_count] for restart in photo.critical_areas] for photo in photos], float
    )
    return np.where(np.isnan(areas), np.inf, areas).swapaxes(0, 1)


def compute_required_areas(areas: Array, success_rate: float) -> Array:
    """Return, for each restart, the area at which `success_rate` of all the views succeed."""
    return np.quantile(areas, success_rate, axis=(1, 2), method="inverted_cdf")


def estimate_area_interval(
    areas: Array, success_rate: float, area: float, max_area: float
) -> Interval:
    """Return the confidence interval around `area`.

    The variance of the log area is the restarts' variance plus a jackknife estimate over photos.

    Args:
        areas: `(restarts, photos, views)` critical areas.
        max_area: The size limit, at which required areas are clipped.
    """
    restart_count, photo_count = areas.shape[:2]
    variances = [_compute_log_areas(areas, success_rate, max_area).var(ddof=1)]
    degrees_of_freedom = [restart_count - 1]
    if photo_count > 1:
        jackknife_estimates = [
            _compute_log_areas(np.delete(areas, index, 1), success_rate, max_area).mean()
            for index in range(photo_count)
        ]
        variances.append((photo_count - 1) * np.var(jackknife_estimates))
        degrees_of_freedom.append(photo_count - 1)
    variance = sum(variances)
    # The Welch-Satterthwaite equation pools the degrees of freedom of the two variances.
    pooled_freedom = variance**2 / max(sum(np.square(variances) / degrees_of_freedom), 1e-30)
    return _compute_t_interval(np.log(area), variance, max(pooled_freedom, 1), AREA_CONFIDENCE)


def estimate_area_ratio(
    areas: Array, baseline_areas: Array, success_rate: float, max_areas: tuple[float, float]
) -> AreaRatio:
    """Return the ratio of the required area to the baseline's.

    The photos and views are the same in both, so only the restarts contribute variance.

    Args:
        max_areas: The size limit of this audit and of the baseline, at which areas are clipped.
    """
    current = _compute_log_areas(areas, success_rate, max_areas[0])
    baseline = _compute_log_areas(baseline_areas, success_rate, max_areas[1])
    log_ratio = current.mean() - baseline.mean()
    variance = current.var(ddof=1) / len(current) + baseline.var(ddof=1) / len(baseline)
    degrees_of_freedom = len(current) + len(baseline) - 2
    interval = _compute_t_interval(log_ratio, variance, degrees_of_freedom, RATIO_CONFIDENCE)
    best_ratio = float(np.exp(current.min() - baseline.min()))
    return AreaRatio(round(float(np.exp(log_ratio)), 3), interval, best_ratio)


def _compute_log_areas(areas: Array, success_rate: float, max_area: float) -> Array:
    log_areas: Array = np.log(compute_required_areas(areas, success_rate).clip(max=max_area))
    return log_areas


def _compute_t_interval(
    log_mean: float, variance: float, degrees_of_freedom: float, confidence: float
) -> Interval:
    """Return the exponential of Student's t interval around `log_mean`."""
    radius = student_t.ppf((1 + confidence) / 2, degrees_of_freedom) * np.sqrt(variance)
    low, high = np.exp([log_mean - radius, log_mean + radius]).round(AREA_DECIMALS).tolist()
    return low, high
