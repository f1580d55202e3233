"""Parsing of lengths, perturbation budgets, input sizes and normalisation statistics."""

import math
import re
from collections.abc import Sequence
from typing import Literal

from physpatch.errors import UserError, format_option

MM_PER_UNIT = {"mm": 1.0, "cm": 10.0, "in": 25.4, "inch": 25.4, "inches": 25.4, '"': 25.4}
MIN_STICKER_WIDTH_MM = 5.0
MIN_INPUT_SIDE_PX = 8
MAX_INPUT_SIDE_PX = 4096
MAX_NORMALIZATION_STD = 2  # A larger standard deviation was computed on 0-255 pixel values.

# A comma is a decimal separator only where it cannot be a thousands separator.
LENGTH_PATTERN = re.compile(r"\s*(?P<number>\d*\.?\d+|\d+,\d{1,2})\s*(?P<unit>\D+?)\s*")
INPUT_SIZE_PATTERN = re.compile(r"\s*(?P<height>\d+)\s*(?:[x\u00d7,]\s*(?P<width>\d+)\s*)?")

Interpolation = Literal["bilinear", "bicubic"]
# These are (mean, std) for pixels in [0, 1]. Each has one value, or one for each channel.
NormalizationStatistics = tuple[tuple[float, ...], tuple[float, ...]]

NORMALIZATION_PRESETS: dict[str, NormalizationStatistics] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "none": ((0,), (1,)),
    "0-255": ((0,), (1 / 255,)),
    "0.5 / 0.5": ((0.5,), (0.5,)),
}


def parse_size_mm(size: str | float, keyword: str = "size") -> float:
    """Return a length in millimetres.

    Args:
        size: Text such as "80mm", "8 cm" or "3in", or a number of millimetres.
        keyword: The parameter to name in an error.
    """
    if isinstance(size, str):
        match = LENGTH_PATTERN.fullmatch(size.lower())
        if not match or match["unit"] not in MM_PER_UNIT:
            raise UserError(
                f"{format_option(keyword, size)} is not a length.\n"
                "Use a number and a unit: 80mm, 8cm or 3in."
            )
        size_mm = float(match["number"].replace(",", ".")) * MM_PER_UNIT[match["unit"]]
    else:
        size_mm = float(size)
    if not size_mm >= MIN_STICKER_WIDTH_MM:  # The negated comparison also rejects NaN.
        raise UserError(
            f"{format_option(keyword, size)} is too small to print and cut.\n"
            f"Use at least {MIN_STICKER_WIDTH_MM:g}mm."
        )
    return size_mm


def parse_epsilon(epsilon: str | float, keyword: str = "eps") -> float:
    """Return a perturbation budget as a number.

    Args:
        epsilon: A number, or a fraction such as "16/255".
        keyword: The parameter to name in an error.
    """
    # After a leading zero, a comma can only be a decimal separator.
    text = re.sub(r"^\s*0,", "0.", str(epsilon))
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise UserError(
            f"{format_option(keyword, epsilon)} is not a number or a fraction.\n"
            "Use a value such as 16/255 or 0.03."
        ) from None


def parse_input_size(size: int | str | Sequence[int] | None) -> tuple[int, int] | None:
    """Return `(width, height)` in pixels, or None if `size` is None.

    Args:
        size: The side of a square, or the height and then the width: 224, "240x320" or (240, 320).
    """
    if size is None:
        return None
    text = str(size) if isinstance(size, int | str) else "x".join(map(str, size))
    if match := INPUT_SIZE_PATTERN.fullmatch(text.lower()):
        height = int(match["height"])
        width = int(match["width"] or height)
        if all(MIN_INPUT_SIDE_PX <= side <= MAX_INPUT_SIDE_PX for side in (width, height)):
            return width, height
    raise UserError(
        f"{format_option('input_size', size)} is invalid.\n"
        f"Use sides of {MIN_INPUT_SIDE_PX} to {MAX_INPUT_SIDE_PX} pixels, such as 224 or 240x320."
    )


def parse_normalization(text: str) -> NormalizationStatistics:
    """Return `(mean, std)` from a key of `NORMALIZATION_PRESETS` or from "M M M / S S S"."""
    if preset := NORMALIZATION_PRESETS.get(text.strip().lower()):
        return preset
    try:
        mean, std = map(_parse_floats, text.split("/"))
    except ValueError:
        mean = std = ()
    has_valid_lengths = len(mean) in (1, 3) and len(std) in (1, 3)
    if not (has_valid_lengths and min(std) > 0 and math.isfinite(sum(mean + std))):
        raise UserError(
            f"{format_option('normalize', text)} is invalid.\nUse imagenet, none, 0-255, or "
            'means and standard deviations: "0.5 0.5 0.5 / 0.2 0.2 0.2".'
        )
    if max(std) > MAX_NORMALIZATION_STD:
        raise UserError(
            f"{format_option('normalize', text)} is on a scale of 0 to 255.\n"
            "Divide each number by 255."
        )
    return mean, std


def _parse_floats(text: str) -> tuple[float, ...]:
    """Return the numbers in `text`, which may be separated by spaces, commas or brackets."""
    return tuple(map(float, re.findall(r"[^\s,()\[\]]+", text)))
