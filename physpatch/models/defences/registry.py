"""Resolution of the `defence` option: a built-in name, a module, or "file.py:function"."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from physpatch.acceleration import create_frozen_copy
from physpatch.config import DEFAULT_OPTIMIZATION
from physpatch.diffusion.prior import load_prior
from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.io.fingerprints import compute_fingerprint
from physpatch.io.source_files import compute_script_digests
from physpatch.models.defences.base import Defence
from physpatch.models.defences.jpeg import compress_jpeg
from physpatch.models.defences.transforms import (
    apply_local_gradient_smoothing,
    purify_images,
)
from physpatch.models.loaders.python_file import is_function_reference, load_module
from physpatch.rng import preserve_rng_state

# Each factory takes a device and returns the defence's function.
DEFENCES: dict[str, Callable[[torch.device], Callable[..., Tensor]]] = {
    "jpeg": lambda _: compress_jpeg,
    "lgs": lambda _: apply_local_gradient_smoothing,
    "sdedit": lambda device: partial(purify_images, load_prior(DEFAULT_OPTIMIZATION.prior, device)),
}
NOISE_DEFENCES = {"sdedit"}  # Their functions take noise as a second argument.


@preserve_rng_state()
def create_defence(defence: str | nn.Module, device: torch.device) -> Defence:
    """Return the `Defence` that the option specifies. A diffusion prior loads on first use."""
    if isinstance(defence, nn.Module):
        return _create_module_defence(type(defence).__name__, defence, device)
    if is_function_reference(defence):
        hint = "Check that it runs outside physpatch."
        with wrap_errors(f"Cannot load the defence '{defence}'", hint):
            module = load_module(defence)
            source_digests = compute_script_digests(Path(defence.rpartition(":")[0]))
            return _create_module_defence(Path(defence).name, module, device, source_digests)
    if defence not in DEFENCES:
        raise UserError(
            f"{format_option('defence', defence)} is not supported.\n"
            f"Choose from none, {', '.join(DEFENCES)}, or use file.py:function."
        )
    get_function = cache(partial(DEFENCES[defence], device))
    return Defence(
        defence,
        lambda *inputs: get_function()(*inputs),
        takes_noise=defence in NOISE_DEFENCES,
        supports_batches=True,
    )


def _create_module_defence(
    name: str, module: nn.Module, device: torch.device, source_digests: Sequence[str] = ()
) -> Defence:
    frozen = create_frozen_copy(module, device)
    fingerprint = compute_fingerprint(module, *source_digests)
    return Defence(name, lambda images: frozen(images.to(device)).to(images.device), fingerprint)
