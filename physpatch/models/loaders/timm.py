"""Pretrained timm classifiers, by name, hub id or directory."""

import re
from typing import Any

from torch import nn

from physpatch.errors import UserError, format_option
from physpatch.io.hub import get_source_kind, load_timm_network, read_model_config
from physpatch.models.base import ModelSpec
from physpatch.models.classes import ClassNames
from physpatch.models.loaders.options import LoadOptions
from physpatch.models.preprocessing import InputAdapter, InputLayout
from physpatch.models.processors import from_timm_config

CLIP_NAME_PATTERN = re.compile("clip|pe_core")
CLIP_EMBEDDING_DIMS = (384, 512, 640, 768, 1024, 1152, 1280)


def resolve_spec(name: str, options: LoadOptions) -> ModelSpec | None:
    """Return the spec of a pretrained timm model, or None if `name` is not one."""
    import timm

    if config := read_model_config(name):
        if "pretrained_cfg" not in config:
            return None
        scheme = "local-dir" if get_source_kind(name) == "folder" else "hf-hub"
        return _build_spec(name, f"{scheme}:{name}", config["pretrained_cfg"] | config, options)
    pretrained_config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    if pretrained_config is None or not pretrained_config.has_weights:
        return None
    return _build_spec(name, name, pretrained_config.to_dict() | {"architecture": name}, options)


def _build_spec(
    name: str, timm_name: str, config: dict[str, Any], options: LoadOptions
) -> ModelSpec:
    """Return the spec for `config`. `timm_name` is the argument of `timm.create_model`."""
    if not _has_classifier_head(config):
        raise UserError(
            f"{format_option('model', name)} has no trained classifier head.\n"
            "Use a model that was trained for image classification."
        )
    preprocessing, default_normalization = from_timm_config(config, options.input_size)
    normalization = options.override_normalization(default_normalization)
    layout = InputLayout(channels=config["input_size"][0])
    network_options = {}
    if options.input_size and config.get("fixed_input_size"):
        network_options["img_size"] = preprocessing.size[::-1]

    def build_network() -> nn.Module:
        return InputAdapter(load_timm_network(timm_name, **network_options), normalization, layout)

    return ModelSpec(
        name=name,
        kind=get_source_kind(name),
        preprocessing=preprocessing,
        classes=_read_class_names(config),
        build_network=build_network,
        statistics=options.statistics,
    )


def _has_classifier_head(config: dict[str, Any]) -> bool:
    class_count = config["num_classes"]
    # For a CLIP image encoder, timm's `num_classes` is the dimension of the embedding.
    is_clip = CLIP_NAME_PATTERN.search(f"{config.get('architecture')} {config.get('tag')}")
    is_embedding = is_clip and class_count in CLIP_EMBEDDING_DIMS and not config.get("label_names")
    return bool(class_count) and not is_embedding


def _read_class_names(config: dict[str, Any]) -> ClassNames | None:
    """Return the configured or default class names, or None for a single unnamed logit."""
    class_count = config["num_classes"]
    labels = config.get("label_names")
    if isinstance(labels, dict):
        # JSON stores the indices as strings, and some indices may be missing.
        labels = [labels.get(str(index), f"class {index}") for index in range(class_count)]
    if labels:
        descriptions = config.get("label_descriptions") or {}
        return ClassNames(tuple(str(descriptions.get(label, label)) for label in labels))
    return ClassNames.create_default(class_count) if class_count > 1 else None
