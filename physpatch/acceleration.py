"""Inference optimisations: batch-norm folding, channels-last layout, bfloat16 and Winograd."""

import copy
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from physpatch.device import use_full_precision

FOLDING_TOLERANCE = 1e-3  # Relative and absolute, between the outputs before and after folding.
# On a smaller feature map, the Winograd transform of the kernels costs more than it saves.
MIN_WINOGRAD_PIXELS = 24**2


def create_frozen_copy(network: nn.Module, device: torch.device) -> nn.Module:
    """Return a float32 copy in evaluation mode, whose parameters do not require gradients."""
    frozen = copy.deepcopy(network).eval().to(device, torch.float32)
    for parameter in frozen.parameters():
        # A copied TorchScript module has non-leaf weights, on which `requires_grad_` fails.
        parameter.detach_()
    return frozen


class AcceleratedModule(nn.Module):
    """Runs a frozen network channels-last in `dtype`. Its inputs and outputs are float32."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network
        self.dtype = dtype
        for layer in network.modules():
            # Autocast alone would convert these weights again on every call.
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
            # The rounding of a channels-last group norm depends on the number of threads.
            if isinstance(layer, nn.GroupNorm):
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())

    def forward(self, images: Tensor, *args: object) -> Any:
        images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            output = self.network(images, *args)
        return output.float() if torch.is_tensor(output) else [tensor.float() for tensor in output]


@use_full_precision()
def accelerate_network(network: nn.Module, example: Tensor, dtype: torch.dtype) -> nn.Module:
    """Return an optimised copy of a frozen `network`, or `network` if the copy is not equivalent.

    A user's network may `view` a channels-last tensor or reuse a convolution's output, either of
    which breaks the optimised copy. The copy is therefore validated on the `example` batch.
    """
    optimized = copy.deepcopy(network)
    try:
        _replace_frozen_batch_norms(optimized, example.device)
        _fold_batch_norms(optimized, example)
        torch.testing.assert_close(
            optimized(example), network(example), rtol=FOLDING_TOLERANCE, atol=FOLDING_TOLERANCE
        )
        optimized = AcceleratedModule(optimized, dtype)
        optimized(example)
    except (RuntimeError, AssertionError):
        return network
    return optimized


def _replace_frozen_batch_norms(network: nn.Module, device: torch.device) -> None:
    """Replace the `FrozenBatchNorm2d` layers of detectors by `BatchNorm2d`, which can be folded."""
    for name, layer in list(network.named_modules()):
        if type(layer).__name__.endswith("FrozenBatchNorm2d"):
            norm = nn.BatchNorm2d(len(layer.get_buffer("bias")), getattr(layer, "eps", 1e-5))
            norm.load_state_dict(layer.state_dict(), strict=False)
            network.set_submodule(name, norm.eval().requires_grad_(False).to(device))


def _fold_batch_norms(network: nn.Module, example: Tensor) -> None:
    """Fold each batch norm into the preceding convolution, found by tracing one forward pass."""
    layer_names = {layer: name for name, layer in network.named_modules()}
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def record_call(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append((layer, inputs[0], output))

    with ExitStack() as hooks:
        for layer in layer_names:
            if type(layer) is nn.Conv2d or isinstance(layer, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(record_call))
        network(example)
    call_counts = Counter(layer for layer, _, _ in calls)
    producers = {id(output): layer for layer, _, output in calls}
    for norm, norm_input, _ in calls:
        conv = producers.get(id(norm_input))
        if not (isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)):
            continue
        if call_counts[conv] == call_counts[norm] == 1 and norm.track_running_stats:
            network.set_submodule(layer_names[conv], fuse_conv_bn_eval(conv, norm))
            # timm's `BatchNormAct2d` includes the activation, which must be preserved.
            network.set_submodule(layer_names[norm], getattr(norm, "act", nn.Identity()))


class _WinogradConv2d(nn.Conv2d):
    """A 3x3 convolution by NNPACK's Winograd algorithm, which needs fewer multiplications."""

    def forward(self, features: Tensor) -> Tensor:
        if features[0, 0].numel() < MIN_WINOGRAD_PIXELS:
            return super().forward(features)
        # Samples run individually, so that the result does not depend on the rest of the batch.
        outputs = [
            torch._nnpack_spatial_convolution(sample.contiguous(), self.weight, self.bias, (1, 1))
            for sample in features.split(1)
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def supports_winograd(device: torch.device) -> bool:
    """Return whether `device` is an AVX2 CPU. NNPACK's AVX2 kernels underuse an AVX-512 CPU."""
    is_avx2 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return is_avx2 and torch._nnpack_available()


def enable_winograd(network: nn.Module) -> nn.Module:
    """Switch the eligible convolutions of a float32 `network` to Winograd in place; return it."""
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.padding_mode == "zeros"
            and layer.groups == 1
            and layer.kernel_size == (3, 3)
            and layer.stride == layer.padding == layer.dilation == (1, 1)
        ):
            layer.__class__ = _WinogradConv2d
    return network
