"""Every format version, and every rule for a document in an older format.

Stored documents are never upgraded: loading one and writing it back gives the same JSON. A field
that a later release added is an `optional_field`, and the functions here interpret its absence.

Format history:
    Run 1: No model signatures, no placement footprints, and none of `NEUTRAL_RANGES`. It stored
        an `input_size` and a `resize` of "crop" even where they had no effect.
    Run 2: No results for each photo.
    Audit 1: No results for each photo.
    Manifest 1: Omits some inputs that change the results, such as the code of a defence.
"""

import shlex
from collections.abc import Mapping
from statistics import multimode
from typing import TYPE_CHECKING, Any

from physpatch.config import InputSize, Range, TransformRanges
from physpatch.errors import UserError, format_option

if TYPE_CHECKING:  # These modules import this one for their format versions.
    from physpatch.schemas.audits import Audit
    from physpatch.schemas.records import Placement
    from physpatch.schemas.runs import Run
    from physpatch.schemas.scenes import CaptureResult

RUN_FORMAT_VERSION = 3
AUDIT_FORMAT_VERSION = 2
MANIFEST_FORMAT_VERSION = 2
PROFILE_FORMAT_VERSION = 1
SCENE_FORMAT_VERSION = 1
SCORE_FORMAT_VERSION = 1
EVALUATION_FORMAT_VERSION = 1
ATTACK_FORMAT_VERSION = 1
COMPARISON_FORMAT_VERSION = 1
HARDENING_FORMAT_VERSION = 1

# Each `TransformRanges` field that run format 1 lacks, with the range that has no effect.
NEUTRAL_RANGES: dict[str, Range] = {
    "ink_red_green": (1, 1),
    "ink_yellow_blue": (1, 1),
    "contrast": (1, 1),
    "ink_tint": (0, 0),
    "glare": (0, 0),
    "sharpening": (0, 0),
    "chroma_blur": (0, 0),
}

# A run without `RunSettings.runtime_defaults` used these instead of its detector's own defaults.
LEGACY_CONFIDENCE_THRESHOLD = 0.5
LEGACY_ULTRALYTICS_NMS_IOU = 0.7


def require_supported_version(document: Mapping[str, Any], max_version: int, path: object) -> None:
    """Raise `UserError` if the `format_version` of the document at `path` exceeds `max_version`.

    Raises:
        KeyError: If `document` has no `format_version`.
    """
    version = document["format_version"]
    if version > max_version:
        raise UserError(
            f"{path} was written by a newer physpatch: its format_version is {version}, and this "
            f"release reads up to {max_version}.\nUpgrade physpatch to open it."
        )


def require_current_manifest(manifest: Mapping[str, Any], directory: object) -> None:
    """Raise `UserError` if the manifest of `directory` is too old to resume from."""
    version = manifest["format_version"]
    if version < MANIFEST_FORMAT_VERSION:
        raise UserError(
            f"{directory} was written by an earlier physpatch, whose manifest (format_version "
            f"{version}) cannot verify that the inputs are unchanged.\n"
            f"Its files are intact. Choose a new directory for {format_option('out')}."
        )


def require_comparable_baseline(baseline: "Audit", objects: object) -> None:
    """Raise `UserError` if `baseline` is too old for a paired comparison.

    Args:
        objects: The audited directory, for the command that the message suggests.
    """
    if baseline.format_version < AUDIT_FORMAT_VERSION:
        raise UserError(
            f"{format_option('baseline')} has format version {baseline.format_version}, which "
            "lacks the results for each photo that a comparison needs.\nRegenerate it with the "
            f"model options of {baseline.models[0].name} and this audit's other options: "
            f"physpatch audit {shlex.quote(str(objects))} --model BASELINE_MODEL --out NEW_BASELINE"
        )


def fill_neutral_ranges(stored_ranges: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored_ranges` with the neutral range for each field that it lacks."""
    return {**NEUTRAL_RANGES, **stored_ranges}


def omit_neutral_ranges(ranges: TransformRanges) -> dict[str, Any]:
    """Return the fields of `ranges` to store. This is the inverse of `fill_neutral_ranges`."""
    return {
        name: value
        for name, value in ranges.model_dump().items()
        if name not in NEUTRAL_RANGES or value != NEUTRAL_RANGES[name]
    }


def get_effective_input_size(run: "Run") -> InputSize | None:
    """Return the `input_size` that overrode the native size of the run's models, if any.

    In format 1, `input_size` was only a default for a model that declares no size.
    """
    return None if run.format_version == 1 else run.settings.input_size


def has_ignored_crop(run: "Run") -> bool:
    """Return whether `run` stores `resize="crop"` but may not have applied it.

    Format 1 ignored that value for a model whose own preprocessing crops.
    """
    return run.format_version == 1 and run.settings.resize == "crop"


def has_model_signatures(run: "Run") -> bool:
    """Return whether every model of `run` has an output signature, which format 1 lacks."""
    return all(reference.signature for reference in run.models)


def uses_runtime_defaults(run: "Run") -> bool:
    """Return whether the run's models took their defaults from their own runtime and metadata."""
    return bool(run.settings.runtime_defaults)


def resolve_confidence_threshold(threshold: float | None, runtime_defaults: bool) -> float | None:
    """Return a detector's confidence threshold, or None to select its runtime's default."""
    if threshold:
        return threshold
    return None if runtime_defaults else LEGACY_CONFIDENCE_THRESHOLD


def resolve_ultralytics_nms_iou(runtime_iou: float | None, runtime_defaults: bool) -> float | None:
    """Return the default NMS IoU of an Ultralytics export whose runtime uses `runtime_iou`."""
    return runtime_iou if runtime_defaults else LEGACY_ULTRALYTICS_NMS_IOU


def is_placement_renderable(placement: "Placement | None") -> bool:
    """Return whether a patch can be rendered on a photo with this placement.

    Run format 1 inpainted the marker in a photo, and stored its placement with no footprint.
    """
    return placement is None or placement.footprint is not None


def has_explicit_label(capture: "CaptureResult") -> bool:
    """Return whether the user specified `capture.label`, rather than the model predicting it."""
    if capture.label_given is not None:
        return capture.label_given
    # An older scene lacks `label_given`. A predicted label is always a most frequent prediction.
    most_frequent_indices = multimode(photo.answer.index for photo in capture.photos)
    return capture.label.index not in most_frequent_indices
