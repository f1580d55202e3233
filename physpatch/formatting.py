"""Formatting of numbers and file names for messages, reports and JSON."""

import math
import os
from collections.abc import Mapping

# The tolerance, in 8-bit levels, covers the rounding error of a float32 measurement.
LEVEL_TOLERANCE = 1e-3
SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60}


def format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage, such as "50%" or "94.5%".

    One decimal is kept, so that 94.5% never appears to meet a target of 95%.
    """
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def format_duration(seconds: float) -> str:
    """Return a duration in the largest unit in which its value is at least 2."""
    for unit, unit_seconds in SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_epsilon(epsilon: float, norm: str = "linf") -> str:
    """Return a perturbation budget as it is conventionally written.

    A whole number of 8-bit levels under `linf` is a fraction, such as "8/255". Any other budget
    is a decimal with four significant digits.
    """
    levels = 255 * epsilon
    if norm == "linf" and math.isfinite(levels):
        whole_levels = round(levels)
        if whole_levels > 0 and abs(levels - whole_levels) < LEVEL_TOLERANCE:
            return f"{whole_levels}/255"
    return f"{float(f'{epsilon:.4g}'):g}"  # The second conversion avoids an exponent below 1e6.


def decode_filename(name: str) -> str:
    """Return `name` with its non-UTF-8 bytes escaped, so that JSON and HTML can store it."""
    return os.fsencode(name).decode(errors="backslashreplace")


def format_area(area: float | None) -> str:
    """Format a fraction of the frame as a percentage. None means that no patch succeeded."""
    return "none found" if area is None else f"{100 * area:.3g}%"


def to_command_arguments(options: Mapping[str, object]) -> list[str]:
    """Return the command-line arguments that set `options`, for a suggested command."""
    arguments = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            arguments.append(flag)
        else:
            for element in value if isinstance(value, list) else [value]:
                arguments += [flag, str(element)]
    return arguments
