"""Checkpoint files of resumable optimisation and training."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from physpatch.io.files import write_atomically
from physpatch.transfer import map_tensors


def write_checkpoint(file: Path, state: Mapping[str, Any]) -> None:
    """Replace `file` atomically. Tensors are stored on the CPU, so that any device can resume."""
    buffer = io.BytesIO()
    torch.save(map_tensors(torch.Tensor.cpu, state), buffer)
    write_atomically(file, buffer.getvalue(), replace=True)


def read_checkpoint(file: Path) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(file, weights_only=True)
    return state
