"""Coverage of the interval, on margins drawn from a known random-effects model."""

import numpy as np
import pytest
from scipy.stats import norm

from physpatch.patch.intervals import estimate_rate, has_test_split

NO_PRINT_EFFECT = np.zeros(8)


def sample_margins(generator, photo_count, mean, photo_std):
    photo_effects = generator.normal(mean, photo_std, (photo_count, 1))
    return photo_effects + generator.normal(size=(photo_count, 200 // photo_count))


def estimate_interval(margins, print_offsets=NO_PRINT_EFFECT, groups=None, is_test=None):
    groups = groups or range(len(margins))
    is_test = is_test or [False] * len(margins)
    return estimate_rate(margins, print_offsets, groups, is_test, is_optimized=False).interval


@pytest.mark.parametrize(
    ("photo_count", "mean", "photo_std"), [(4, 0, 1), (4, 3, 1.5), (4, -1, 0.3), (20, 1, 2)]
)
def test_interval_covers_rate_on_new_photos(photo_count, mean, photo_std):
    generator = np.random.default_rng(0)
    expected = norm.cdf(mean / np.hypot(1, photo_std))
    samples = [sample_margins(generator, photo_count, mean, photo_std) for _ in range(200)]
    lower, upper = np.array([estimate_interval(margins) for margins in samples]).T
    assert np.mean((lower <= expected) & (expected <= upper)) > 0.9
    assert np.median(upper - lower) < (0.8 if photo_count == 4 else 0.45)


def test_print_variance_widens_interval():
    margins = sample_margins(np.random.default_rng(0), 10, 0, 0.3)
    wide_interval = estimate_interval(margins, print_offsets=np.linspace(-1, 1, 8))
    assert np.diff(wide_interval) > 2 * np.diff(estimate_interval(margins))


def test_duplicate_photos_do_not_narrow_interval():
    margins = sample_margins(np.random.default_rng(0), 4, 0, 1)
    interval = estimate_interval(np.tile(margins, (3, 1)), groups=[0, 1, 2, 3] * 3)
    assert interval == pytest.approx(estimate_interval(margins), abs=0.01)


def test_interval_covers_test_split_when_training_photos_are_overfitted():
    margins = sample_margins(np.random.default_rng(0), 20, 0, 0.3)
    margins[8:] += 10
    lower, _ = estimate_interval(margins, is_test=[index < 8 for index in range(20)])
    assert lower < 0.5 < (margins > 0).mean()


@pytest.mark.parametrize(
    ("groups", "test_count", "expected"),
    [([0, 1, 2, 3, 4], 4, True), ([0, 0, 1, 2, 3], 4, False), ([0, 1, 2, 3, 4], 5, False)],
)
def test_test_split_requires_four_distinct_photos_and_training_photo(groups, test_count, expected):
    assert has_test_split(groups, [index < test_count for index in range(5)]) == expected
