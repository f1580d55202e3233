"""Moving nested tuples, lists and dictionaries of tensors between the CPU and a device."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Nested = TypeVar("Nested")


def map_tensors(function: Callable[[Tensor], Tensor], nested: Nested) -> Nested:
    """Return `nested` with `function` applied to each of its tensors."""
    mapped: Nested = tree_map_only(Tensor, function, nested)
    return mapped


def upload_tensors(nested: Nested, device: torch.device) -> Nested:
    """Return `nested` on `device`, by a single transfer.

    Every value must be exact in float32, so an integer must be at most 2**24.
    """
    if device.type == "cpu":
        return nested
    tensors = [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]
    packed = torch.cat([tensor.flatten().float() for tensor in tensors]).to(device)
    parts = iter(packed.split([tensor.numel() for tensor in tensors]))
    return map_tensors(lambda tensor: next(parts).view(tensor.shape).to(tensor.dtype), nested)
