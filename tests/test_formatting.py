import numpy as np
import pytest

from physpatch.formatting import format_duration, format_epsilon, format_percent


@pytest.mark.parametrize(
    ("epsilon", "norm", "expected"),
    [
        (8 / 255, "linf", "8/255"),
        (float(np.float32(16 / 255)), "linf", "16/255"),
        (0.03, "linf", "0.03"),
        (0.5 / 255, "linf", "0.001961"),
        (0, "linf", "0"),
        (3, "l2", "3"),
        (8 / 255, "l2", "0.03137"),
        (12_000, "l1", "12000"),
    ],
)
def test_format_epsilon_uses_fraction_only_for_whole_linf_levels(epsilon, norm, expected):
    assert format_epsilon(epsilon, norm) == expected


def test_format_percent_does_not_round_up_to_target():
    assert [format_percent(fraction) for fraction in (0.945, 0.95)] == ["94.5%", "95%"]


def test_format_duration_switches_unit_at_two():
    durations = [format_duration(seconds) for seconds in (119, 120, 7200)]
    assert durations == ["119 s", "2 minutes", "2 hours"]
