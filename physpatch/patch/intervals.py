"""The interval of a simulated success rate, with the photo as the sampling unit.

A random-effects model treats a view's margin as the sum of a photo effect, a printer effect and
view noise, each normal. The interval holds 95% of the posterior of the rate over new photos of
the object, for one print.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri
from torch import Tensor

from physpatch.schemas.records import Rate

Array = NDArray[np.float64]

POSTERIOR_DRAWS = 4000
POSTERIOR_SEED = 0
LOWER_QUANTILE = 0.025
UPPER_QUANTILE = 0.975
# The ratio of the between-photo variance to the within-photo variance has a prior with one degree
# of freedom. It determines the interval only for one or two photos.
PRIOR_VARIANCE_RATIO = 1.0
# Training photos overstate the rate by this many probits, divided by the root of their count.
OVERFITTING_PROBITS = 0.3
MIN_TEST_PHOTOS = 4
MIN_VARIANCE = 1e-6  # in squared logits


def compute_empirical_rate(margins: Array | Tensor) -> Rate:
    """Return the fraction of positive `margins`, with its Clopper-Pearson interval."""
    return Rate.from_outcomes((margins > 0).flatten().tolist())


def has_test_split(photo_groups: Sequence[int], is_test: Sequence[bool]) -> bool:
    """Return whether `MIN_TEST_PHOTOS` distinct photos are held out from a training split."""
    test_groups = set(compress(photo_groups, is_test))
    return len(test_groups) >= MIN_TEST_PHOTOS and not all(is_test)


def estimate_rate(
    margins: Array,
    print_offsets: Array,
    photo_groups: Sequence[int],
    is_test: Sequence[bool],
    *,
    is_optimized: bool,
) -> Rate:
    """Return the rate over all photos, with an interval for new photos and another print.

    Args:
        margins: `(photos, views)` logit margins, positive for a successful attack.
        print_offsets: The change in the mean margin for each of several random prints.
        photo_groups: One identifier for each photo, equal for duplicates.
        is_test: Whether each photo is in the test split.
        is_optimized: Whether the patch was optimised on the photos outside the test split.
    """
    groups = np.array(photo_groups)
    test_mask = np.array(is_test)
    use_test_split = has_test_split(photo_groups, is_test)
    # The first split determines the mean. Every split contributes to the variance.
    splits = [test_mask, ~test_mask] if use_test_split else [np.ones_like(test_mask)]
    photo_means = [_average_duplicates(margins[split].mean(1), groups[split]) for split in splits]
    within_variance = max(float(margins.var(1, ddof=1).mean()), MIN_VARIANCE)
    lower, upper = _compute_probit_interval(
        photo_means, within_variance, print_offsets, compute_empirical_rate(margins[splits[0]])
    )
    if is_optimized and not use_test_split:
        lower -= OVERFITTING_PROBITS / np.sqrt(len(photo_means[0]))
    pooled = compute_empirical_rate(margins)
    interval = min(ndtr(lower), pooled.interval[0]), max(ndtr(upper), pooled.interval[1])
    return Rate(n=pooled.n, success_rate=pooled.success_rate, interval=interval)


def _compute_probit_interval(
    photo_means: list[Array], within_variance: float, print_offsets: Array, empirical_rate: Rate
) -> tuple[float, float]:
    """Return the posterior interval of the rate in probits, by Monte Carlo sampling.

    Args:
        photo_means: For each split, the mean margin of each distinct photo.
        within_variance: The variance of the margins among the views of one photo.
        empirical_rate: The fraction of positive margins in the first split.
    """
    sum_of_squares = sum(len(means) * means.var() for means in photo_means)
    sum_of_squares += PRIOR_VARIANCE_RATIO * within_variance
    degrees_of_freedom = sum(len(means) - 1 for means in photo_means) + 1
    total_std = np.sqrt(sum_of_squares / degrees_of_freedom + within_variance)
    # Margins need not be normal, so the mean is clipped to agree with the empirical rate.
    mean = np.clip(photo_means[0].mean(), *(ndtri(empirical_rate.interval) * total_std))

    generator = np.random.default_rng(POSTERIOR_SEED)
    between_variance = sum_of_squares / generator.chisquare(degrees_of_freedom, POSTERIOR_DRAWS)
    mean_draws = generator.normal(mean, np.sqrt(between_variance / len(photo_means[0])))
    print_draws = generator.normal(print_offsets.mean(), print_offsets.std(ddof=1), POSTERIOR_DRAWS)
    # The interval covers both the typical print, which was scored, and a random one.
    probits = [mean_draws, mean_draws + print_draws] / np.sqrt(between_variance + within_variance)
    lower = np.quantile(probits, LOWER_QUANTILE, axis=1).min()
    upper = np.quantile(probits, UPPER_QUANTILE, axis=1).max()
    return lower, upper


def _average_duplicates(values: Array, groups: NDArray[np.int_]) -> Array:
    return np.array([values[groups == group].mean() for group in np.unique(groups)])
