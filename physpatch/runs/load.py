"""Loading a stored run's photos, classes and model, in order to score, evaluate or refine it."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from physpatch.eot.backgrounds import Background
from physpatch.errors import UserError, format_option
from physpatch.io.fingerprints import is_same_signature
from physpatch.io.images import read_image
from physpatch.io.model_paths import resolve_portable_path
from physpatch.models.base import CHECK_PHOTO_COUNT
from physpatch.models.classes import ClassNames
from physpatch.models.defences.registry import DEFENCES
from physpatch.models.ensemble import Ensemble
from physpatch.models.loaders.registry import may_contain_code
from physpatch.models.loading import ModelOptions, load_ensemble
from physpatch.objectives.predictions import compute_confidences
from physpatch.runs.model_records import LOCAL_MODEL_KINDS, STORED_OPTIONS
from physpatch.schemas import migrations
from physpatch.schemas.records import ClassLabel
from physpatch.schemas.runs import ModelReference, Run, get_background_filename

# These options change a model's predictions on photos, but not its signature.
RESIZE_OPTIONS = "resize", "crop_pct", "interpolation"
PIPELINE_OPTIONS = "defence", "threshold", "nms_iou"
# These options change a model's signature, so an override requires a second comparison.
NORMALIZATION_OPTIONS = frozenset({"normalize", "bgr"})
CONFIDENCE_TOLERANCE = 0.1  # A stored photo has been JPEG-compressed since its prediction.


def load_backgrounds(run: Run) -> list[Background]:
    """Return the photos that `run` stored, with their placements, boxes and test split."""
    return [
        Background(
            name=record.file,
            photo=read_image(run.folder / get_background_filename(index)),
            placement=record.placement,
            fingerprint=record.origin,
            held_out=bool(record.held_out),
            box=record.box,
            box_source=record.box_source,
            source_hash=record.thumbnail_hash,
        )
        for index, record in enumerate(run.backgrounds)
    ]


def match_class(label: ClassLabel, classes: ClassNames) -> int | str:
    """Return the index of `label`, or its name if `classes` has another class at that index."""
    # A model with no class names may have had a dataset's names in the run.
    has_same_index = label.index < len(classes) and (
        classes.get_name(label.index) == label.name or not classes.has_names
    )
    return label.index if has_same_index else label.name


def resolve_run_classes(
    run: Run, classes: ClassNames, label: str | int | None = None, target: str | int | None = None
) -> tuple[str | int | None, str | int | None]:
    """Return `label` and `target`, each with the run's class, if it has one, as its default."""
    if label is None and run.aim.label:
        label = match_class(run.aim.label, classes)
    if target is None and run.aim.target:
        target = match_class(run.aim.target, classes)
    return label, target


def load_run_model(run: Run, **options: Unpack[ModelOptions]) -> tuple[Ensemble, bool]:
    """Load the model of `run`, with `options` overriding the stored ones.

    Stored options that describe the network, such as its class names and normalisation, are
    applied only to a network whose outputs match the run's.

    Returns:
        The model, and whether its network, preprocessing and defence are all the run's.
    """
    overrides: dict[str, Any] = {
        key: value for key, value in options.items() if value is not None and value is not False
    }
    if isinstance(overrides.get("model"), Ensemble):
        model = load_ensemble(**overrides)
        option_names = *RESIZE_OPTIONS, *PIPELINE_OPTIONS
        return model, _is_same_network(run, model) and _has_same_options(run, model, option_names)

    _reject_unnamed_defence(run, overrides)
    stored_options = _get_stored_options(run, overrides)
    is_recorded_model = "model" not in overrides
    if is_recorded_model:
        overrides["model"] = [_resolve_model_name(run, reference) for reference in run.models]
    try:
        original = _load_original_model(run, stored_options, overrides)
    except UserError:
        # The stored options must fit the run's network, but they need not fit a replacement.
        if is_recorded_model and "weights" not in overrides:
            raise
        original = None
    if original:
        return original
    weights = stored_options["weights"] if is_recorded_model else None
    return _load_different_model(run, {"weights": weights} | overrides), False


def _reject_unnamed_defence(run: Run, overrides: Mapping[str, Any]) -> None:
    """Raise `UserError` if the run's defence is user code, which only the user may name."""
    defence = run.settings.defence
    if defence not in (None, *DEFENCES) and "defence" not in overrides:
        raise UserError(
            f"This run used the custom defence {defence}, and code is never loaded from a run.\n"
            f"Pass {format_option('defence')} as you did to optimize, or pass "
            f"{format_option('defence', 'none')}."
        )


def _resolve_model_name(run: Run, reference: ModelReference) -> str:
    """Return the name or path to load. Code is refused, because the run may be untrusted."""
    is_local = reference.kind in LOCAL_MODEL_KINDS
    name = resolve_portable_path(reference.name, run.folder) if is_local else reference.name
    if reference.kind == "code" or may_contain_code(name):
        raise UserError(
            f"This run used the model {reference.name}, which can contain code, and code is never "
            f"loaded from a run.\nPass {format_option('model')} again, as you did to optimize."
        )
    if is_local and not Path(name).is_absolute():
        raise UserError(
            f"The run's model {name} was not found.\nPass {format_option('model')} again."
        )
    return name


def _get_stored_options(run: Run, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the run's `load_model` options, with any overrides of `weights` and `defence`."""
    settings = run.settings
    stored_options = {key: getattr(settings, key) for key in STORED_OPTIONS}
    stored_options["input_size"] = migrations.get_effective_input_size(run)
    stored_options["defence"] = overrides.get("defence", settings.defence)
    if overrides.get("weights"):
        stored_options["weights"] = overrides["weights"]
    elif settings.weights:
        stored_options["weights"] = resolve_portable_path(settings.weights, run.folder)
    return stored_options


def _load_original_model(
    run: Run, stored_options: dict[str, Any], overrides: dict[str, Any]
) -> tuple[Ensemble, bool] | None:
    """Load the model with the stored options, and apply `overrides` if its network is the run's.

    Returns:
        None for a different network. Otherwise the model, and whether `overrides` left its
        predictions as they were in the run.
    """
    load_model = partial(
        load_ensemble, run.settings.input_size, migrations.uses_runtime_defaults(run)
    )
    original_model = load_model(**overrides | stored_options)
    if not _is_same_network(run, original_model):
        return None
    model = original_model
    if overrides.keys() & stored_options.keys():
        model = load_model(**stored_options | overrides)
    is_unchanged = (
        model.preprocessings == original_model.preprocessings
        and model.task == original_model.task
        and _has_same_options(run, model, PIPELINE_OPTIONS)
        and (NORMALIZATION_OPTIONS.isdisjoint(overrides) or _is_same_network(run, model))
        and not migrations.has_ignored_crop(run)
    )
    return model, is_unchanged


def _load_different_model(run: Run, overrides: dict[str, Any]) -> Ensemble:
    """Load a network that is not the run's. It inherits only the resizing and the defence."""
    settings = run.settings
    inherited_options = {key: getattr(settings, key) for key in (*RESIZE_OPTIONS, "defence")}
    model = load_ensemble(settings.input_size, **inherited_options | overrides)
    if settings.classes and not all(member.spec.classes for member in model.members):
        raise UserError(
            f"The outputs of {model.names[0]} differ from those of this run's model, so its "
            f"classes may be in another order.\nPass its class names as {format_option('classes')}."
        )
    return model


def _has_same_options(run: Run, model: Ensemble, option_names: Sequence[str]) -> bool:
    return all(
        _normalize_option(name, model.options.get(name))
        == _normalize_option(name, getattr(run.settings, name))
        for name in option_names
    )


def _normalize_option(name: str, value: Any) -> Any:
    """Return an option's effective value. A run without `runtime_defaults` omits `threshold`."""
    if name == "threshold":
        return migrations.resolve_confidence_threshold(value, runtime_defaults=False)
    return value or None


def _is_same_network(run: Run, model: Ensemble) -> bool:
    """Return whether each member's outputs match those of the run's member at the same index."""
    if len(run.models) != len(model.members):
        return False
    for reference, member in zip(run.models, model.members, strict=True):
        if reference.kind == member.spec.kind == "hub" and reference.name != member.spec.name:
            return False
    try:
        if migrations.has_model_signatures(run):
            return _has_same_signatures(run, model)
        return _has_same_base_names(run, model) and _has_same_confidences(run, model)
    except UserError:  # A different network may be unable to run at the run's input size.
        return False


def _has_same_signatures(run: Run, model: Ensemble) -> bool:
    return all(
        is_same_signature(reference.signature or [], member.signature)
        for reference, member in zip(run.models, model.members, strict=True)
    )


def _has_same_base_names(run: Run, model: Ensemble) -> bool:
    return all(
        Path(reference.name).name == Path(member.spec.name).name
        for reference, member in zip(run.models, model.members, strict=True)
    )


def _has_same_confidences(run: Run, model: Ensemble) -> bool:
    """Return whether `model` reproduces the stored predictions on the first batch of photos."""
    photos = [background.photo for background in load_backgrounds(run)[:CHECK_PHOTO_COUNT]]
    # `Ensemble.predict` would log the preprocessing of a model that may be discarded.
    outputs = [
        member.predict(member.preprocessing.preprocess_photos(photos)) for member in model.members
    ]
    stored_predictions = [record.answer for record in run.backgrounds[:CHECK_PHOTO_COUNT]]
    return all(
        prediction.index < len(confidences)
        and abs(confidences[prediction.index] - prediction.confidence) < CONFIDENCE_TOLERANCE
        for prediction, confidences in zip(
            stored_predictions, compute_confidences(model, outputs), strict=True
        )
    )
