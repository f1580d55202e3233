"""A timm or torchvision architecture with the user's checkpoint."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from physpatch.errors import UserError, format_option
from physpatch.io.hub import read_model_config
from physpatch.models.base import ModelSpec
from physpatch.models.loaders.checkpoint import EMA_KEYS, Checkpoint, StateDict, read_checkpoint
from physpatch.models.loaders.options import LoadOptions
from physpatch.models.preprocessing import InputAdapter, InputLayout, Normalization, Preprocessing
from physpatch.models.processors import from_timm_config
from physpatch.units import NORMALIZATION_PRESETS

log = logging.getLogger(__name__)

# No hidden layer has this size, so it identifies the tensors whose shape depends on `num_classes`.
SENTINEL_CLASS_COUNT = 7919
# Only training uses tensors with these keys. Any other unexpected tensor may change predictions.
TRAINING_STATE_PATTERN = re.compile(
    r"criterion|loss|class_weight|pos_weight|n_averaged", re.IGNORECASE
)
# For these architectures, torchvision's pretrained weights set `transform_input`, which no state
# dict records. The values are the prefixes of the auxiliary heads, which evaluation mode skips.
INCEPTION_AUXILIARY_PREFIXES = {"inception_v3": ("AuxLogits.",), "googlenet": ("aux1.", "aux2.")}


@dataclass(frozen=True)
class _Architecture:
    """One library's implementation of a named architecture.

    Attributes:
        build_network: Takes `num_classes`, and also `in_chans` if `supports_grayscale` is True.
        ignored_prefixes: Prefixes of the checkpoint keys that the network does not need.
    """

    description: str
    build_network: Callable[..., nn.Module]
    preprocessing: Preprocessing
    normalization: Normalization
    supports_grayscale: bool
    ignored_prefixes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _LoadedNetwork:
    """A network with its weights loaded. `key_prefix` precedes its keys in the checkpoint."""

    architecture: _Architecture
    network: nn.Module
    channel_count: int
    key_prefix: str


@dataclass(frozen=True)
class _EmaModelSpec(ModelSpec):
    """A spec whose name includes `ema_key`, because the file's checksum covers two weight sets."""

    ema_key: str = ""

    @property
    def short_name(self) -> str:
        return f"{super().short_name.removesuffix(')')}, {self.ema_key})"


class _StateDictMismatchError(Exception):
    """The state dict does not match the architecture."""


def resolve_spec(name: str, options: LoadOptions) -> ModelSpec | None:
    """Load `options.weights` into the architecture `name`.

    The result is None without weights, and for a hub id or directory, which has its own loader.
    """
    file = options.weights
    if file is None or read_model_config(name):
        return None
    checkpoint = read_checkpoint(file)
    architectures = _list_architectures(name, options)
    if not architectures:
        raise UserError(
            f"Neither timm nor torchvision has an architecture called '{name}'.\n"
            f"Check the spelling of {format_option('model')}."
        )
    mismatches = []
    for architecture in architectures:
        try:
            # Random initialisation must not advance the global generator.
            with torch.random.fork_rng(devices=[]):
                loaded = _load_network(architecture, checkpoint.state_dict)
        except _StateDictMismatchError as mismatch:
            mismatches.append(mismatch)
        else:
            return _build_spec(name, file, checkpoint, loaded, options)
    raise UserError(
        f"{file.name} does not fit {name}: {mismatches[0]}.\n"
        f"Check {format_option('model')} and {format_option('input_size')}, or build the network "
        "in a file.py:function."
    )


def _build_spec(
    name: str, file: Path, checkpoint: Checkpoint, loaded: _LoadedNetwork, options: LoadOptions
) -> ModelSpec:
    architecture = loaded.architecture
    if loaded.channel_count != 3:
        # The architecture's default statistics describe RGB images.
        options.require_statistics(file)
    key_path = [*checkpoint.key_path, *filter(None, loaded.key_prefix.split("."))]
    location = f"'{'.'.join(key_path)}' in {file.name}" if key_path else file.name
    log.info("Weights: %s, loaded into %s.", location, architecture.description)

    ema_key = next((key for key in key_path if key in EMA_KEYS), None)
    create_spec = partial(_EmaModelSpec, ema_key=ema_key) if ema_key else partial(ModelSpec)
    normalization = options.override_normalization(architecture.normalization)
    layout = InputLayout(channels=loaded.channel_count)
    return create_spec(
        name=name,
        kind="weights",
        preprocessing=architecture.preprocessing,
        classes=None,
        build_network=partial(InputAdapter, loaded.network, normalization, layout),
        statistics=normalization.statistics,
        weights_file=file,
        has_user_weights=True,
    )


def _list_architectures(name: str, options: LoadOptions) -> list[_Architecture]:
    """Return the candidates in order of precedence. The two libraries' networks may differ."""
    import timm
    from torchvision import models

    architectures = []
    if timm.is_model(name):
        architectures.append(_get_timm_architecture(name, options))
    if name in models.list_models(models):
        architectures.append(_get_torchvision_architecture(name, options))
    # Without auxiliary heads, both versions of Inception v3 have the same keys. timm's is
    # normalised to [-1, 1] directly, so ImageNet statistics identify torchvision's.
    has_imagenet_statistics = options.statistics == NORMALIZATION_PRESETS["imagenet"]
    if name in INCEPTION_AUXILIARY_PREFIXES and has_imagenet_statistics:
        architectures.reverse()
    return architectures


def _get_timm_architecture(name: str, options: LoadOptions) -> _Architecture:
    import timm

    config = timm.models.get_pretrained_cfg(name).to_dict()
    preprocessing, normalization = from_timm_config(config, options.input_size)
    build_network = partial(timm.create_model, name)
    if config.get("fixed_input_size"):
        build_network = partial(build_network, img_size=preprocessing.size[::-1])
    return _Architecture(
        description=f"timm's {name}",
        build_network=build_network,
        preprocessing=preprocessing,
        normalization=normalization,
        supports_grayscale=True,
    )


def _get_torchvision_architecture(name: str, options: LoadOptions) -> _Architecture:
    from torchvision import models

    transforms = next(iter(models.get_model_weights(name))).transforms()
    crop_side = transforms.crop_size[0]
    resize_side = transforms.resize_size[0]
    preprocessing = Preprocessing((crop_side, crop_side), (resize_side, resize_side))
    description = f"torchvision's {name}"
    build_network = partial(models.get_model, name)
    if name in INCEPTION_AUXILIARY_PREFIXES:
        description += " with transform_input=True"
        build_network = partial(
            build_network, transform_input=True, aux_logits=False, init_weights=False
        )
    return _Architecture(
        description=description,
        build_network=build_network,
        preprocessing=preprocessing.with_size(options.input_size),
        normalization=Normalization(*NORMALIZATION_PRESETS["imagenet"]),
        supports_grayscale=False,
        ignored_prefixes=INCEPTION_AUXILIARY_PREFIXES.get(name, ()),
    )


def _load_network(architecture: _Architecture, state_dict: StateDict) -> _LoadedNetwork:
    """Build the architecture with the class and channel counts of `state_dict`, and load it.

    Raises:
        _StateDictMismatchError: If a key is missing or unexpected, or a shape differs.
    """
    template = architecture.build_network(num_classes=SENTINEL_CLASS_COUNT).state_dict()
    prefix = _select_key_prefix(state_dict, template, architecture.ignored_prefixes)
    weights = {key: state_dict[prefix + key] for key in template if prefix + key in state_dict}
    head_key = next(key for key in weights if template[key].shape[:1] == (SENTINEL_CLASS_COUNT,))
    network_options = {"num_classes": len(weights[head_key])}
    channel_count = 3
    if architecture.supports_grayscale and _has_grayscale_stem(weights, template):
        channel_count = 1
        network_options["in_chans"] = channel_count
    network = architecture.build_network(**network_options)
    for key, expected in network.state_dict().items():
        if key in weights and weights[key].shape != expected.shape:
            raise _StateDictMismatchError(
                f"{key} has shape {tuple(weights[key].shape)}, expected {tuple(expected.shape)}"
            )
    network.load_state_dict(weights)
    return _LoadedNetwork(architecture, network, channel_count, prefix)


def _select_key_prefix(
    state_dict: StateDict, template: StateDict, ignored_prefixes: tuple[str, ...]
) -> str:
    """Return the prefix of the copy of `template` to load from `state_dict`. EMA has priority."""
    prefixes = _find_complete_prefixes(state_dict, template)
    ema_prefixes = [prefix for prefix in prefixes if set(prefix.split(".")) & set(EMA_KEYS)]
    selected_prefix, *other_prefixes = ema_prefixes or prefixes
    if other_prefixes:
        raise _StateDictMismatchError(
            f"it contains the network twice, under '{selected_prefix}' and '{other_prefixes[0]}'"
        )
    expected_keys = {prefix + key for prefix in prefixes for key in template}
    ignored_keys = tuple(prefix + ignored for prefix in prefixes for ignored in ignored_prefixes)
    unexpected_keys = [
        key
        for key in state_dict
        if key not in expected_keys
        and not TRAINING_STATE_PATTERN.search(key)
        and not key.startswith(ignored_keys)
    ]
    if unexpected_keys:
        raise _StateDictMismatchError(f"unexpected key {_summarize_keys(unexpected_keys)}")
    return selected_prefix


def _find_complete_prefixes(state_dict: StateDict, template: StateDict) -> list[str]:
    """Return every prefix under which `state_dict` has all keys of `template`, shortest first.

    DataParallel adds `module.`, Lightning adds `model.`, and `torch.compile` adds `_orig_mod.`.

    Raises:
        _StateDictMismatchError: If there is no such prefix.
    """
    required_keys = [key for key in template if "num_batches" not in key]
    first_key = required_keys[0]
    candidates = [
        key.removesuffix(first_key)
        for key in state_dict
        if key.endswith(first_key) and not TRAINING_STATE_PATTERN.search(key)
    ]
    candidates.sort(key=len)

    def list_missing_keys(prefix: str) -> list[str]:
        return [key for key in required_keys if prefix + key not in state_dict]

    prefixes = [prefix for prefix in candidates if not list_missing_keys(prefix)]
    if not prefixes:
        missing_keys = list_missing_keys(candidates[0] if candidates else "")
        raise _StateDictMismatchError(f"missing key {_summarize_keys(missing_keys)}")
    return prefixes


def _summarize_keys(keys: list[str]) -> str:
    return keys[0] if len(keys) == 1 else f"{keys[0]} and {len(keys) - 1} more"


def _has_grayscale_stem(weights: StateDict, template: StateDict) -> bool:
    """Return whether the first convolution in `weights` has one input channel.

    The stem is located in the key order of `template`, because safetensors sorts a file's keys.
    """
    stem_keys = [key for key, value in template.items() if value.ndim == 4 and value.shape[1] == 3]
    return bool(stem_keys) and weights[stem_keys[0]].shape[1:2] == (1,)
