from contextlib import nullcontext

import pytest

from physpatch.config import AttackSettings, OptimizationSettings, TransformRanges
from physpatch.errors import UserError, use_command_line_names


@pytest.mark.parametrize("is_command_line", [False, True])
@pytest.mark.parametrize(
    ("settings_class", "values", "expected_keyword", "expected_option"),
    [
        (TransformRanges, {"tilt_deg": (9, 1)}, "tilt_deg=(9, 1)", "--tilt-deg 9 1"),
        (TransformRanges, {"scale": (0.2, "x")}, "scale=(0.2, 'x')", "--scale 0.2 x"),
        (TransformRanges, {"max_tilt": 3}, "max_tilt is not a", "--max-tilt is not a"),
        (OptimizationSettings, {"max_seconds": -1}, "max_seconds=-1", "--max-seconds -1"),
        (AttackSettings, {}, "method is required", "--method is required"),
    ],
)
def test_validation_error_names_parameter_and_value(
    settings_class, values, expected_keyword, expected_option, is_command_line
):
    interface = use_command_line_names() if is_command_line else nullcontext()
    with interface, pytest.raises(UserError) as error_info:
        settings_class(**values)
    expected = expected_option if is_command_line else expected_keyword
    assert str(error_info.value).startswith(expected)


def test_attack_summary_shows_linf_epsilon_as_fraction():
    settings = AttackSettings(method="mpa", budgets={"linf": 16 / 255, "l2": 3})
    assert settings.summary == "linf epsilon 16/255, l2 epsilon 3"
