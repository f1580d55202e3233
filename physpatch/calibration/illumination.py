"""Estimating the illumination field and the white point from the chart's grey cells.

Cell values are `(N, 3)` linear RGB in the order of `CELL_POSITIONS`, with NaN where unknown.
"""

import numpy as np
from numpy.polynomial.legendre import legvander2d
from scipy.optimize import least_squares

from physpatch.imaging.planar import Array
from physpatch.printing.chart import (
    CELL_COLORS,
    CELL_POSITIONS,
    COLUMN_COUNT,
    GRAY_LEVELS,
    IS_GRAY_CELL,
    ROW_COUNT,
)

POLYNOMIAL_DEGREE = 4
DEFAULT_RIDGE = 1e-4
RIDGE_PER_DEGREE = 0.05  # Higher-degree terms of the illumination field are penalised more.
LOG_RESIDUAL_SCALE = 0.03
LOG_EPSILON = 1e-4
MIN_UNCLIPPED_FRACTION = 0.3  # A grey level is used only if more of its cells than this are known.


def fit_robust_regression(
    design_matrix: Array, values: Array, residual_scale: float, ridge: Array | float = DEFAULT_RIDGE
) -> Array:
    """Return the coefficients of a ridge regression with a Cauchy loss.

    Args:
        design_matrix: `(N, K)` features.
        values: `(N,)` targets. Rows with NaN are ignored.
        residual_scale: The residual beyond which a row is downweighted as an outlier.
        ridge: The penalty on all coefficients, or `(K,)` penalties.
    """
    is_known = np.isfinite(values)
    feature_count = design_matrix.shape[1]
    design_matrix = np.concatenate([design_matrix[is_known], np.eye(feature_count) * ridge])
    values = np.concatenate([values[is_known], np.zeros(feature_count)])
    coefficients: Array = np.linalg.lstsq(design_matrix, values)[0]
    # The soft L1 loss is convex, so its solution initialises the non-convex Cauchy loss.
    for loss in ("soft_l1", "cauchy"):
        coefficients = least_squares(
            lambda estimate: design_matrix @ estimate - values,
            coefficients,
            jac=lambda _: design_matrix,
            loss=loss,
            f_scale=residual_scale,
            ftol=1e-3,
        ).x
    return coefficients


def estimate_illumination(cells: Array) -> Array:
    """Return the `(N, 3)` value that the darkest grey level would have at each cell.

    That level is the reference because it rarely clips. The log of the field is a 2D Legendre
    polynomial, fitted together with one offset for each other grey level.
    """
    x, y = (2 * (CELL_POSITIONS + 0.5) / (COLUMN_COUNT, ROW_COUNT) - 1).T
    degrees = np.add.outer(range(POLYNOMIAL_DEGREE + 1), range(POLYNOMIAL_DEGREE + 1)).ravel()
    is_included = degrees <= POLYNOMIAL_DEGREE
    basis = legvander2d(x, y, [POLYNOMIAL_DEGREE, POLYNOMIAL_DEGREE])[:, is_included]
    level_indicators = CELL_COLORS[:, :1] == GRAY_LEVELS[1:]
    design_matrix = np.concatenate([basis, level_indicators], 1)[IS_GRAY_CELL]
    ridge = np.concatenate(
        [RIDGE_PER_DEGREE * degrees[is_included], np.full(len(GRAY_LEVELS) - 1, DEFAULT_RIDGE)]
    )
    log_values = np.log(cells[IS_GRAY_CELL] + LOG_EPSILON)
    coefficients = np.stack(
        [
            fit_robust_regression(design_matrix, channel, LOG_RESIDUAL_SCALE, ridge)
            for channel in log_values.T
        ],
        1,
    )
    illumination: Array = np.exp(basis @ coefficients[: basis.shape[1]])
    return illumination


def estimate_white_point(cells: Array) -> Array:
    """Return the `(3,)` colour of the paper, from cells with the illumination divided out."""
    return np.array([_estimate_white_level(channel) for channel in cells.T])


def _estimate_white_level(channel: Array) -> float:
    """Evaluate a power law through the lightest unclipped grey levels at the input level 255."""
    medians = {}
    for level in GRAY_LEVELS:
        values = channel[IS_GRAY_CELL & (CELL_COLORS[:, 0] == level)]
        if np.isfinite(values).mean() > MIN_UNCLIPPED_FRACTION:
            medians[level] = np.nanmedian(values)
    # A line through two points reproduces a measured white. Extrapolation uses three.
    point_count = 2 if 255 in medians else 3
    log_inputs, log_outputs = np.log(list(medians.items())[-point_count:]).T
    return float(np.exp(np.polyval(np.polyfit(log_inputs, log_outputs, 1), np.log(255))))
