"""Construction of an `Ensemble` from the model options that every command accepts."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast, get_args

import torch
from torch import nn

from physpatch.config import DEFAULT_MODEL, InputSize, ResizeMode
from physpatch.device import select_device
from physpatch.errors import UserError, format_option
from physpatch.io.files import PathLike, require_existing_path
from physpatch.models.base import Model
from physpatch.models.classes import ClassNames
from physpatch.models.classifier import Classifier
from physpatch.models.defences.base import DefendedModel
from physpatch.models.defences.registry import create_defence
from physpatch.models.detectors.detector import Detector
from physpatch.models.ensemble import Ensemble
from physpatch.models.loaders.options import LoadOptions
from physpatch.models.loaders.registry import resolve_model_spec
from physpatch.models.loaders.state_dict import has_replaceable_weights, replace_weights
from physpatch.models.preprocessing import Size
from physpatch.models.surrogate import SurrogateModel
from physpatch.rng import preserve_rng_state
from physpatch.schemas.migrations import LEGACY_CONFIDENCE_THRESHOLD
from physpatch.units import Interpolation, parse_input_size, parse_normalization

ModelArgument = PathLike | nn.Module | Sequence[PathLike | nn.Module] | Ensemble

MIN_CROP_PCT = 0.1
CLASSIFIER_ONLY_OPTIONS = "surrogate", "multi_label"
DETECTOR_ONLY_OPTIONS = "threshold", "nms_iou"


class ModelOptions(TypedDict, total=False):
    """The model keywords of every command. `physpatch.load_model` documents them."""

    model: ModelArgument | None
    weights: PathLike | None
    normalize: str | None
    bgr: bool | None
    input_size: InputSize | None
    classes: PathLike | Sequence[str] | None
    multi_label: bool | None
    resize: ResizeMode | None
    crop_pct: float | None
    interpolation: Interpolation | None
    surrogate: PathLike | nn.Module | None
    defence: str | nn.Module | None
    threshold: float | None
    nms_iou: float | None
    device: str | None


def pop_model_options(options: dict[str, Any]) -> ModelOptions:
    """Remove the `ModelOptions` keys from a command's `options`, and return them."""
    keys = [key for key in ModelOptions.__annotations__ if key in options]
    return cast(ModelOptions, {key: options.pop(key) for key in keys})


@preserve_rng_state()
def load_ensemble(
    default_size: InputSize | None = None,
    runtime_defaults: bool = True,
    /,
    **options: Unpack[ModelOptions],
) -> Ensemble:
    """Return the models that `options` specify. Their weights load on first use.

    Args:
        default_size: The input size of a model that does not declare one.
        runtime_defaults: False for a stored run without `RunSettings.runtime_defaults`.
    """
    if unknown_keys := options.keys() - ModelOptions.__annotations__.keys():
        raise UserError(f"There is no option '{min(unknown_keys)}'.\nCheck its spelling.")
    models = options.get("model")
    if isinstance(models, Ensemble):
        _reject_loading_options(options)
        return models
    _validate_option_values(options)
    device = select_device(options.get("device"))
    load_options = _parse_load_options(options, default_size, runtime_defaults, device)
    members = _create_members(DEFAULT_MODEL if models is None else models, load_options, options)

    defence_option = options.get("defence")
    defence_name = None
    if defence_option is not None and defence_option != "none":
        defence = create_defence(defence_option, device)
        defence_name = defence.name
        members = [DefendedModel(member, defence) for member in members]

    resolved_options: dict[str, object] = {
        **options,
        "classes": load_options.classes.descriptions if load_options.classes else None,
        "defence": defence_name,
    }
    if runtime_defaults:
        resolved_options |= _collect_runtime_defaults(members)
    return Ensemble(members, device, resolved_options)


def _reject_loading_options(options: ModelOptions) -> None:
    """Raise `UserError` if an option accompanies an `Ensemble`, on which it has no effect."""
    for key, value in options.items():
        if value and key != "model":
            raise UserError(
                f"This model is already loaded, so {key} has no effect.\n"
                f"Pass {key} to load_model instead."
            )


def _validate_option_values(options: ModelOptions) -> None:
    resize = options.get("resize")
    if resize not in (None, *get_args(ResizeMode)):
        raise UserError(
            f"{format_option('resize', resize)} is not supported.\nUse crop, stretch or pad."
        )
    interpolation = options.get("interpolation")
    if interpolation not in (None, *get_args(Interpolation)):
        raise UserError(
            f"{format_option('interpolation', interpolation)} is not supported.\n"
            "Use bilinear or bicubic."
        )
    crop_pct = options.get("crop_pct")
    if crop_pct is not None and not MIN_CROP_PCT <= crop_pct <= 1:
        raise UserError(
            f"{format_option('crop_pct', crop_pct)} is out of range.\n"
            f"Use the crop size divided by the resize size, from {MIN_CROP_PCT} to 1: 0.875 for "
            "Resize(256) and CenterCrop(224)."
        )
    threshold = options.get("threshold")
    if threshold is not None and not 0 < threshold < 1:
        raise UserError(
            f"{format_option('threshold', threshold)} is out of range.\n"
            "Use a confidence between 0 and 1."
        )
    nms_iou = options.get("nms_iou")
    if nms_iou is not None and not 0 < nms_iou <= 1:
        raise UserError(
            f"{format_option('nms_iou', nms_iou)} is out of range.\n"
            "Use an IoU above 0 and at most 1."
        )


def _parse_load_options(
    options: ModelOptions,
    default_size: InputSize | None,
    runtime_defaults: bool,
    device: torch.device,
) -> LoadOptions:
    weights = options.get("weights")
    normalize = options.get("normalize")
    classes = options.get("classes")
    default_threshold = None if runtime_defaults else LEGACY_CONFIDENCE_THRESHOLD
    load_options = LoadOptions(
        input_size=parse_input_size(options.get("input_size")),
        default_input_size=parse_input_size(default_size),
        weights=require_existing_path(weights) if weights else None,
        statistics=None if normalize is None else parse_normalization(normalize),
        bgr=bool(options.get("bgr")),
        classes=None if classes is None else ClassNames.from_option(classes),
        threshold=options.get("threshold") or default_threshold,
        nms_iou=options.get("nms_iou"),
        runtime_defaults=runtime_defaults,
        device=str(device),
    )
    if weights and options.get("model") is None:
        raise UserError(
            f"{format_option('weights', weights)} requires an architecture name.\n"
            f"Add one, such as {format_option('model', 'resnet18')}."
        )
    return load_options


def _create_members(
    models: PathLike | nn.Module | Sequence[PathLike | nn.Module],
    load_options: LoadOptions,
    options: ModelOptions,
) -> list[Model[Any]]:
    """Return the ensemble's members, each combined with the surrogate if there is one."""
    if isinstance(models, str | os.PathLike | nn.Module):
        models = [models]
    if not models:
        raise UserError(f"{format_option('model')} is empty.\nSpecify at least one model.")
    device = torch.device(load_options.device)
    members = [_create_model(model, load_options, options, device) for model in models]
    _validate_task_options(members, options)
    specs = [member.spec for member in members]

    surrogate_option = options.get("surrogate")
    if surrogate_option is not None:
        surrogate_options = _derive_surrogate_options(
            surrogate_option, load_options, members[0].preprocessing.size
        )
        surrogate = _create_model(surrogate_option, surrogate_options, options, device)
        specs.append(surrogate.spec)
        members = [SurrogateModel(member, surrogate, is_copy=False) for member in members]

    if load_options.weights and not any(spec.has_user_weights for spec in specs):
        raise UserError(
            f"{format_option('weights', options.get('weights'))} requires a PyTorch classifier.\n"
            f"Omit the weights, or use a name such as {format_option('model', 'resnet18')}."
        )
    return members


def _create_model(
    model: PathLike | nn.Module,
    load_options: LoadOptions,
    options: ModelOptions,
    device: torch.device,
) -> Model[Any]:
    spec = resolve_model_spec(model, load_options)
    # With a surrogate, `weights` belongs to whichever of the two is an architecture name.
    is_sole_network = options.get("surrogate") is None
    needs_weights = is_sole_network and spec.kind != "weights" and has_replaceable_weights(spec)
    if load_options.weights and needs_weights:
        spec = replace_weights(spec, load_options.weights)
    preprocessing = (
        spec.preprocessing.with_mode(options.get("resize"))
        .with_crop_pct(options.get("crop_pct"))
        .with_interpolation(options.get("interpolation"))
    )
    spec = replace(
        spec,
        preprocessing=preprocessing,
        classes=load_options.classes or spec.classes,
        bgr_requested=load_options.bgr,
    )
    if spec.task == "detect":
        return Detector(spec, device)
    multi_label = bool(options.get("multi_label"))
    classifier = Classifier(spec, device, multi_label)
    if spec.build_differentiable is None:
        return classifier
    copy_spec = replace(spec, build_network=spec.build_differentiable)
    return SurrogateModel(classifier, Classifier(copy_spec, device, multi_label), is_copy=True)


def _derive_surrogate_options(
    surrogate: PathLike | nn.Module, load_options: LoadOptions, model_input_size: Size
) -> LoadOptions:
    """Return the surrogate's options.

    A published surrogate uses its published preprocessing. Any other inherits the model's options.
    """
    is_published = isinstance(surrogate, str) and not (
        load_options.weights or Path(surrogate.split(":")[0]).is_file()
    )
    if is_published:
        return LoadOptions(classes=load_options.classes)
    return replace(load_options, input_size=None, default_input_size=model_input_size)


def _validate_task_options(members: list[Model[Any]], options: ModelOptions) -> None:
    """Raise `UserError` if `members` have different tasks, or an option does not apply to them."""
    detector_count = sum(member.task == "detect" for member in members)
    if 0 < detector_count < len(members):
        raise UserError(
            "An ensemble cannot mix detectors and classifiers.\n"
            f"In {format_option('model')}, list models of one type."
        )
    model_type = "detector" if detector_count else "classifier"
    for key in CLASSIFIER_ONLY_OPTIONS if detector_count else DETECTOR_ONLY_OPTIONS:
        if options.get(key):
            raise UserError(f"{members[0].name} is a {model_type}.\nOmit {format_option(key)}.")
    if options.get("nms_iou") and not any(member.spec.nms_iou for member in members):
        raise UserError(
            f"{members[0].name} has no NMS step to configure.\nOmit {format_option('nms_iou')}."
        )


def _collect_runtime_defaults(members: list[Model[Any]]) -> dict[str, object]:
    """Return the resolved options that a run stores. An option is None if the members disagree."""
    specs = [member.spec for member in members]
    if not any(spec.task == "detect" or spec.kind == "file" for spec in specs):
        return {}
    resolved: dict[str, object] = {"runtime_defaults": True}
    for key in DETECTOR_ONLY_OPTIONS:
        values = {getattr(spec, key) for spec in specs} - {None}
        resolved[key] = values.pop() if len(values) == 1 else None
    return resolved
