import pytest
from scipy.stats import binomtest

from physpatch.schemas.records import Rate


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 10), (10, 10), (7, 20), (190, 200)])
def test_interval_matches_scipy_clopper_pearson(success_count, trial_count):
    rate = Rate.from_outcomes([True] * success_count + [False] * (trial_count - success_count))
    expected_interval = binomtest(success_count, trial_count).proportion_ci()
    assert rate.interval == pytest.approx(tuple(expected_interval))
