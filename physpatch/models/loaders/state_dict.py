"""Loading a state dict into a network that its own loader has already built."""

import copy
from dataclasses import replace
from pathlib import Path

from torch import nn

from physpatch.errors import format_option, wrap_errors
from physpatch.models.base import ModelSpec
from physpatch.models.loaders.checkpoint import read_checkpoint
from physpatch.models.loaders.python_file import ImportScopedModule
from physpatch.models.preprocessing import InputAdapter


def has_replaceable_weights(spec: ModelSpec) -> bool:
    """Return whether `spec` is a PyTorch classifier, as opposed to a detector or an export."""
    return spec.task != "detect" and (spec.has_user_weights or spec.weights_file is None)


def unwrap_network(network: nn.Module) -> nn.Module:
    """Return the user's own module inside physpatch's wrappers. It has the user's keys."""
    while isinstance(network, InputAdapter | ImportScopedModule):
        network = network.network
    return network


def replace_weights(spec: ModelSpec, file: Path) -> ModelSpec:
    """Return a spec whose network is a copy of that of `spec`, with the weights in `file`."""
    state_dict = read_checkpoint(file).state_dict

    def build_network() -> nn.Module:
        network = copy.deepcopy(spec.build_network())
        hint = f"Set {format_option('weights')} to a state dict with exactly that network's keys."
        with wrap_errors(f"{file.name} does not fit {spec.short_name}", hint, RuntimeError):
            unwrap_network(network).load_state_dict(state_dict)
        return network

    return replace(spec, build_network=build_network, weights_file=file, has_user_weights=True)
