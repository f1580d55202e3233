"""Selection of the compute device, its batch size and the floating-point precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from physpatch.errors import UserError, format_option, wrap_errors

ResultT = TypeVar("ResultT")

INFERENCE_BATCH_SIZES = {"cpu": 8, "cuda": 128}
DEFAULT_INFERENCE_BATCH_SIZE = 32


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device called `name`.

    Args:
        name: A torch device name. None or "auto" selects CUDA or MPS if it is available and has
            the kernels that rendering needs, and the CPU otherwise.
    """
    if name is None or name == "auto":
        device = torch.accelerator.current_accelerator(check_available=True)
        if device is None or (device.type == "mps" and not has_rendering_kernels(device)):
            return torch.device("cpu")
        return device
    cpu_option = format_option("device", "cpu")
    with wrap_errors(
        f"Cannot use {format_option('device', name)}", f"Use {cpu_option}, or omit the option."
    ):
        device = torch.zeros(1, device=name).device
    if device.type == "mps" and not has_rendering_kernels(device):
        raise UserError(
            f"torch {torch.__version__} lacks backward kernels on MPS, such as grid_sample's.\n"
            f"Upgrade torch, set PYTORCH_ENABLE_MPS_FALLBACK=1, or use {cpu_option}."
        )
    return device


def has_rendering_kernels(device: torch.device) -> bool:
    """Return whether `device` has the resampling operators of rendering, with their gradients."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for dimension_count in 2, 3:
                size = (2,) * dimension_count
                source = torch.zeros(1, 1, *size, device=device, requires_grad=True)
                grid = torch.zeros(1, *size, dimension_count, device=device, requires_grad=True)
                output = F.grid_sample(source, grid, padding_mode="border", align_corners=False)
                torch.autograd.grad(output.sum(), (source, grid))
            indices = torch.zeros(1, 2, dtype=torch.long, device=device)
            table = torch.zeros(1, 1, device=device)
            F.embedding_bag(indices, table, per_sample_weights=indices.float(), mode="sum")
            image = torch.zeros(1, 1, 4, 4, device=device, requires_grad=True)
            for mode in "bilinear", "bicubic":
                output = F.interpolate(image, (2, 2), mode=mode, antialias=True)
                torch.autograd.grad(output.sum(), image)
    except RuntimeError:  # NotImplementedError is a subclass.
        return False
    return True


def get_inference_batch_size(device: torch.device) -> int:
    """Return the number of images in one forward pass without gradients on `device`."""
    return INFERENCE_BATCH_SIZES.get(device.type, DEFAULT_INFERENCE_BATCH_SIZE)


def run_in_batches(
    run_batch: Callable[[slice], ResultT], item_count: int, batch_size: int
) -> list[ResultT]:
    """Return the results of `run_batch` for consecutive slices of `range(item_count)`.

    If a call runs out of memory, it and all later calls use half as many items, so `run_batch`
    must be safe to repeat. `torch.OutOfMemoryError` propagates if a single item does not fit.
    """
    results = []
    start = 0
    while start < item_count:
        stop = min(start + batch_size, item_count)
        try:
            results.append(run_batch(slice(start, stop)))
        except torch.OutOfMemoryError:
            if stop - start == 1:
                raise
            # The retry is outside this block, whose traceback references the failed call's tensors.
            batch_size = (stop - start) // 2
        else:
            start = stop
    return results


@cache
def get_constant(
    values: tuple[Any, ...], device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return `values` as a shared tensor, which is uploaded once and must not be modified."""
    with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
        return torch.tensor(values, dtype=dtype, device=device)


def get_fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = (
            device.type == "cpu"
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
            and torch.cpu._is_avx512_bf16_supported()
        )
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Disable TF32, with which NVIDIA GPUs round float32 operands to three significant digits."""
    backends: Any = torch.backends
    operator_settings = backends.cudnn.conv, backends.cuda.matmul
    previous_precisions = [settings.fp32_precision for settings in operator_settings]
    for settings in operator_settings:
        settings.fp32_precision = "ieee"
    try:
        yield
    finally:
        for settings, precision in zip(operator_settings, previous_precisions, strict=True):
            settings.fp32_precision = precision
