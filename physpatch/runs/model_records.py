"""The fields of `run.json` that record which model was attacked and how it was loaded."""

from pathlib import Path
from typing import Any

from physpatch.io.model_paths import to_portable_path
from physpatch.models.base import Model
from physpatch.models.ensemble import Ensemble
from physpatch.schemas.runs import ModelReference
from physpatch.units import parse_input_size

# `RunSettings` stores these keywords of `load_model` under the same names.
STORED_OPTIONS = (
    "resize",
    "input_size",
    "classes",
    "weights",
    "normalize",
    "bgr",
    "multi_label",
    "defence",
    "threshold",
    "nms_iou",
    "crop_pct",
    "interpolation",
)
LOCAL_MODEL_KINDS = "folder", "file"  # The name of such a model is a path.


def make_model_references(model: Ensemble, run_directory: Path) -> list[ModelReference]:
    """Return a reference to each member, with local paths relative to `run_directory`."""
    return [_make_model_reference(member, run_directory) for member in model.members]


def get_model_settings(model: Ensemble, run_directory: Path) -> dict[str, Any]:
    """Return the fields of `RunSettings` that record the options that `model` was loaded with."""
    keys = *STORED_OPTIONS, "runtime_defaults"
    settings = {key: model.options.get(key) or None for key in keys}
    if input_size := parse_input_size(settings["input_size"]):
        width, height = input_size
        settings["input_size"] = width if width == height else (height, width)
    # `weights` may belong to the surrogate alone, which a run does not record.
    if any(member.spec.has_user_weights for member in model.members):
        settings["weights"] = to_portable_path(str(settings["weights"]), run_directory)
    else:
        settings["weights"] = None
    return settings


def _make_model_reference(member: Model[Any], run_directory: Path) -> ModelReference:
    name, kind = member.spec.name, member.spec.kind
    return ModelReference(
        name=to_portable_path(name, run_directory) if kind in LOCAL_MODEL_KINDS else name,
        kind=kind,
        signature=member.signature,
        checksum=member.checksum,
    )
