import pytest
from hypothesis import given
from hypothesis import strategies as st

from physpatch import UserError
from physpatch.units import parse_epsilon, parse_input_size, parse_size_mm


@pytest.mark.parametrize(
    ("size", "expected_mm"), [("80mm", 80), (" 8 CM ", 80), ("3in", 76.2), ("7,5cm", 75), (60, 60)]
)
def test_parse_size_converts_units_to_millimeters(size, expected_mm):
    assert parse_size_mm(size) == pytest.approx(expected_mm)


@pytest.mark.parametrize("size", ["80", "", "-8cm", "0mm", "80px", "1,000mm", "nan", float("nan")])
def test_parse_size_rejects_invalid_length_and_names_keyword(size):
    with pytest.raises(UserError, match=f"^max_size={size!r} is"):
        parse_size_mm(size, "max_size")


@given(st.integers(1, 5000))
def test_parse_size_agrees_between_inches_and_centimeters(tenths):
    inches = 1 + tenths / 10
    assert parse_size_mm(f"{inches}in") == pytest.approx(parse_size_mm(f"{inches * 2.54}cm"))


@pytest.mark.parametrize(
    ("text", "expected"), [("0.03", 0.03), ("0,03", 0.03), (" 8 / 256", 1 / 32)]
)
def test_parse_epsilon_accepts_decimals_and_fractions(text, expected):
    assert parse_epsilon(text) == expected


@pytest.mark.parametrize("text", ["", "3%", "1,000", "1/0", "1/2/3", "8/"])
def test_parse_epsilon_rejects_invalid_text(text):
    with pytest.raises(UserError, match="16/255"):
        parse_epsilon(text)


@pytest.mark.parametrize("size", ["240x320", (240, 320)])
def test_parse_input_size_takes_height_first_and_returns_width_first(size):
    assert parse_input_size(size) == (320, 240)
