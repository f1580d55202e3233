"""The conclusion, the notes and the suggested commands of `harden`."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from physpatch.formatting import decode_filename, format_area, format_percent, to_command_arguments
from physpatch.reporting.headlines import Headline
from physpatch.reporting.notes import describe_unreadable_files
from physpatch.schemas.attacks import UnreadableFile
from physpatch.schemas.hardening import HardeningResult

MIN_AREA_GAIN = 1.5  # A smaller ratio of the areas is within the variation of the attack.
MIN_VALIDATION_IMAGES = 50
# Few validation images give intervals too wide to show masking, so this difference gets a note.
MIN_TRANSFER_ADVANTAGE = 0.1
BASELINE_DIRECTORY = "audits/original"
HARDENED_DIRECTORY = "audits/hardened"


def build_hardening_headline(result: HardeningResult) -> Headline:
    """Return the conclusion. Only an audit's gate can pass a model, so it is never "passed"."""
    before, after = result.area_before, result.area_after
    areas = f"{after.summary} of the image for 50% success, against {before.summary} before"
    confirmation = f"Confirm it on photos of your objects: `{result.audit_commands[-1]}`"
    if result.is_gradient_masked:
        sentence = (
            "The hardened model's gradient is masked: patches from the original model beat those "
            "optimised against it."
        )
        next_step = "Do not rely on these figures. Audit it with the original as its `--surrogate`."
        return Headline(sentence, next_step, "inconclusive")
    if after.area >= MIN_AREA_GAIN * before.area:
        sentence = f"In simulation, a fresh patch now needs {areas}."
        return Headline(sentence, confirmation, "inconclusive")
    sentence = f"No gain was measured: in simulation, a fresh patch needs {areas}."
    if before.bound == after.bound is not None:
        next_step = "Both models are outside the tested sizes. Change `--scale`."
    else:
        next_step = "Try more images, more `--epochs`, or a larger `--max-accuracy-drop`."
    return Headline(sentence, next_step, "inconclusive" if after.bound == "above" else "vulnerable")


def collect_hardening_notes(
    result: HardeningResult,
    *,
    missing_class_count: int,
    excluded_count: int,
    unreadable_files: Sequence[UnreadableFile],
) -> list[str]:
    """Return the notes in descending order of importance.

    Args:
        missing_class_count: The number of the model's classes that have no training image.
        excluded_count: The number of training images that are also validation images.
    """
    notes = []
    if masked_areas := [point.area for point in result.curve if point.is_gradient_masked]:
        notes.append(
            f"The gradient is masked at an area of {', '.join(map(format_area, masked_areas))}: "
            "the transferred patches beat the white-box ones, so a stronger attack exists."
        )
    elif suspect_areas := [
        point.area for point in result.curve if point.transfer_advantage >= MIN_TRANSFER_ADVANTAGE
    ]:
        notes.append(
            f"The gradient may be masked at an area of {', '.join(map(format_area, suspect_areas))}"
            ": the transferred patches beat the white-box ones, but within their interval. Add "
            "validation images, or audit the model with the original as its --surrogate too."
        )
    if missing_class_count:
        notes.append(
            f"{missing_class_count} of the model's classes have no training image, so the hardened "
            "model may have forgotten them. Add images of every class that you use."
        )
    if result.interpolation < 1:
        notes.append(
            f"Training cost more than {100 * result.settings.max_accuracy_drop:g} points of clean "
            f"accuracy, so the saved weights are {format_percent(result.interpolation)} of the way "
            "from the original to the trained ones. --max-accuracy-drop changes that limit."
        )
    if result.accuracy_after.n < MIN_VALIDATION_IMAGES:
        notes.append(
            f"{result.accuracy_after.n} validation images cannot measure the clean accuracy "
            "precisely. Test it on more before you deploy the model."
        )
    if excluded_count:
        notes.append(f"Left out {excluded_count} training images that are also validation images.")
    notes += describe_unreadable_files(unreadable_files)
    notes.append(
        "Hardening raises the area that a patch needs, and does not make the model robust: a large "
        "enough patch still succeeds, and a longer attack may need less."
    )
    return notes


def format_audit_commands(
    original_options: Mapping[str, Any], hardened_options: Mapping[str, Any]
) -> list[str]:
    """Return the audit of the original model, and that of the hardened one against it."""
    commands = (
        [*_to_arguments(original_options), "--out", BASELINE_DIRECTORY],
        [
            *_to_arguments(hardened_options),
            *("--baseline", BASELINE_DIRECTORY, "--out", HARDENED_DIRECTORY),
        ],
    )
    return [
        decode_filename(shlex.join(["physpatch", "audit", "objects/", *arguments]))
        for arguments in commands
    ]


def _to_arguments(options: Mapping[str, Any]) -> list[str]:
    return to_command_arguments(
        {
            name: value is True or _format_value(name, value)
            for name, value in options.items()
            if value is not None and value is not False and name != "device"
        }
    )


def _format_value(name: str, value: Any) -> str:
    """Return an option's value, or a placeholder if it exists only in memory."""
    if name == "model" and isinstance(value, list | tuple):
        (value,) = value
    if name == "input_size" and isinstance(value, list | tuple):
        return "x".join(map(str, value))
    if not isinstance(value, str | float | int | os.PathLike):
        return name.upper()
    # An absolute path would reveal the user's name in a shared report.
    return os.path.relpath(str(value)) if os.path.isabs(str(value)) else str(value)  # noqa: PTH117
