"""Reading the state dict from a checkpoint file, without running any pickled code."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from physpatch.errors import format_option, wrap_errors

StateDict = dict[str, Tensor]

EMA_KEYS = ("state_dict_ema", "model_ema")
# These are in timm's order of precedence.
STATE_DICT_KEYS = (*EMA_KEYS, "state_dict", "model_state_dict", "model", "net")
# Files from before torch 1.6 cannot be scanned for their globals, so the common ones are listed.
LEGACY_GLOBALS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)


@dataclass(frozen=True)
class Checkpoint:
    """A state dict, and the path of keys to it in its file. A top-level one has no keys."""

    state_dict: StateDict
    key_path: tuple[str, ...]


class _PickleStub:
    """An inert replacement for every pickled class or function that is not part of a tensor."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(file: Path) -> Checkpoint:
    """Return the file's EMA weights if it has any, or else its ordinary weights."""
    hint = (
        f"Set {format_option('weights')} to a state dict or a checkpoint of plain tensors, as "
        ".pth, .ckpt or .safetensors."
    )
    with wrap_errors(f"Cannot read the weights {file}", hint):
        is_safetensors = file.suffix.lower() == ".safetensors"
        content: Mapping[Any, Any] = load_file(file) if is_safetensors else _load_pickle(file)
        if not isinstance(content, Mapping):
            raise ValueError("the file contains a pickled object, not a state dict")
        key_path = []
        while key := _find_state_dict_key(content):
            key_path.append(key)
            content = content[key]
        state_dict = {str(key): value for key, value in content.items() if torch.is_tensor(value)}
        if not state_dict:
            key_names = ", ".join(map(str, content))
            raise ValueError(f"the file has no state dict, only the keys {key_names}")
    return Checkpoint(state_dict, tuple(key_path))


def _load_pickle(file: Path) -> Any:
    """Load a `torch.save` file, with `_PickleStub` substituted for each unsafe global."""
    global_names: Sequence[str] = LEGACY_GLOBALS
    if zipfile.is_zipfile(file):
        global_names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals([(_PickleStub, name) for name in global_names]):
        return torch.load(file, "cpu", weights_only=True)


def _find_state_dict_key(content: Mapping[Any, Any]) -> str | None:
    for key in STATE_DICT_KEYS:
        value = content.get(key)
        if isinstance(value, Mapping) and _contains_tensors(value):
            return key
    return None


def _contains_tensors(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_contains_tensors, value.values()))
    return torch.is_tensor(value)
