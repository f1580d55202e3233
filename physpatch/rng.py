"""Seeded random generators, and protection of the global ones.

`physpatch/__init__.py` imports this module, so it imports torch only on demand.
"""

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch


def make_generator(*keys: object, data: bytes = b"") -> "torch.Generator":
    """Return a CPU generator whose seed is the CRC-32 of `keys` and `data`.

    Each purpose gets an independent stream, so that the number of draws from one stream never
    affects another.

    Args:
        keys: Values that identify the stream, such as the user's seed and a purpose.
        data: Binary content to include, such as an image's pixels.
    """
    import torch

    key = " ".join(map(str, keys)).encode()
    return torch.Generator().manual_seed(zlib.crc32(key + data))


@contextmanager
def preserve_rng_state(seed: int | None = None) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on exit. Also a decorator.

    Constructing a network draws its initial weights from these, and user code may reseed them.

    Args:
        seed: If not None, all three are seeded with it on entry. It must be below 2**32.
    """
    torch = sys.modules.get("torch")  # If torch is not imported, it has no state to restore.
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch:
            stack.enter_context(_fork_torch_rng(will_seed=seed is not None))
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            if torch:
                torch.manual_seed(seed)
        yield


def _fork_torch_rng(will_seed: bool) -> AbstractContextManager[object]:
    """Return a context that restores torch's CPU generator and any device's that may change."""
    import torch

    # Reading a device's generator initialises the device, so it is read only when necessary.
    accelerator = None
    if will_seed or torch.cuda.is_initialized():
        accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count() if accelerator else 0)
    return torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cuda")
