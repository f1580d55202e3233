"""Building a frozen network, and inferring its properties from fixed probe images."""

from contextlib import suppress
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from physpatch.acceleration import accelerate_network, create_frozen_copy
from physpatch.device import get_fast_dtype, use_full_precision
from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.io.hub import LOAD_HINT
from physpatch.models.base import ModelSpec
from physpatch.models.bpda import StraightThroughMode
from physpatch.models.checks import DeferredChecks
from physpatch.models.outputs import (
    CaptureFactory,
    FinalActivationCapture,
    GradientUnmasker,
    InverseActivation,
    LogitCapture,
    OpaqueModule,
    OutputActivation,
    PerSampleModule,
    ScoreExtractor,
    is_nonlinear_activation,
)
from physpatch.models.preprocessing import Size
from physpatch.rng import preserve_rng_state

# The mean RGB colours of the probe images: reddish, greenish, dark and light.
PROBE_COLORS = (0.7, 0.4, 0.3), (0.3, 0.6, 0.4), (0.2, 0.2, 0.3), (0.7, 0.7, 0.9)
PROBE_NOISE_RESOLUTIONS = 3, 9, 27, 81
PROBE_NOISE_STD = 0.15
OUT_OF_RANGE_GAINS = -30, -5, 5, 30  # These scale the probe images far outside [0, 1].
SIGNATURE_VALUES_PER_PROBE = 3
OUTPUT_TOLERANCE = 1e-4  # The relative error up to which two outputs are equal.


def create_probe_images(size: Size) -> Tensor:
    """Return four fixed `(3, H, W)` images of multi-scale noise, each with one black pixel."""
    generator = torch.Generator().manual_seed(0)
    images = torch.tensor(PROBE_COLORS)[..., None, None]
    for resolution in PROBE_NOISE_RESOLUTIONS:
        noise = torch.randn(len(PROBE_COLORS), 3, resolution, resolution, generator=generator)
        images = images + PROBE_NOISE_STD * F.interpolate(noise, size[::-1], mode="bilinear")
    images[..., 0, 0] = 0
    return images.clamp(0, 1)


def compute_signature(logits: Tensor) -> list[float]:
    """Return a fixed random projection of `(N, classes)` probe logits, to identify a model."""
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(logits.shape[1], SIGNATURE_VALUES_PER_PROBE, generator=generator)
    return (logits @ projection).flatten().tolist()


@preserve_rng_state()
def build_frozen_network(name: str, spec: ModelSpec, device: torch.device) -> nn.Module:
    """Load the network of `spec`, and return a frozen copy on `device`."""
    hint = "Check that it runs outside physpatch." if spec.kind == "code" else LOAD_HINT
    with wrap_errors(f"Cannot load the model '{name}'", hint):
        network = spec.build_network()
    with wrap_errors(f"Cannot copy {name} to {device}", f"Try {format_option('device', 'cpu')}."):
        return create_frozen_copy(network, device)


class ClassifierNetwork:
    """A frozen classifier network, with lazily built variants for inference and for gradients.

    The constructor raises `UserError` if the network fails on the probes or is not deterministic.

    Attributes:
        module: The unoptimised network, which returns `(B, classes)` scores.
        probes: The `(4, 3, H, W)` probe images, on the network's device.
        probe_logits: The `(4, classes)` logits of the probes, on the CPU.
    """

    def __init__(
        self, name: str, spec: ModelSpec, device: torch.device, *, is_multi_label: bool
    ) -> None:
        self.module = ScoreExtractor(build_frozen_network(name, spec, device))
        self.probes = create_probe_images(spec.preprocessing.size).to(device)
        self._probe_scores = self._compute_probe_scores(name)
        # An independent score is compared with a threshold, so its logit must not be shifted.
        self._has_independent_scores = is_multi_label or self._probe_scores.shape[1] == 1
        self._inverse_activation = InverseActivation(self._detect_output_activation())
        self.probe_logits: Tensor = self._inverse_activation(self._probe_scores).cpu()

    @cached_property
    def inference_module(self) -> nn.Module:
        """The float32 variant that returns exact logits."""
        module = nn.Sequential(self.module, self._inverse_activation)
        if self._contains_layer(OpaqueModule):
            return module
        return self._accelerate_module(module, torch.float32)

    @cached_property
    def precise_module(self) -> nn.Module:
        """The float32 variant for gradients."""
        if self.capture_factory or self.needs_straight_through or self._traced_module:
            return self._build_gradient_module(torch.float32)
        return self.inference_module

    @cached_property
    def fast_module(self) -> nn.Module:
        """The bfloat16 variant for gradients, or `precise_module` without hardware support."""
        dtype = get_fast_dtype(self.probes.device)
        return self.precise_module if dtype == torch.float32 else self._build_gradient_module(dtype)

    @cached_property
    def needs_straight_through(self) -> bool:
        """Whether the network rounds, casts to integers or disables gradients."""
        module = self._traced_module or self.module
        with torch.enable_grad(), StraightThroughMode() as mode, suppress(RuntimeError):
            module(self.probes[:1].clone().requires_grad_())
        return bool(mode.was_applied)

    @cached_property
    def capture_factory(self) -> CaptureFactory | None:
        """The factory of the logit capture, or None if there is no output activation."""
        captures_final_activation = self._has_independent_scores or self._contains_layer(
            torch.jit.ScriptModule
        )
        capture_type = FinalActivationCapture if captures_final_activation else LogitCapture
        create_capture = partial(capture_type, class_count=self._probe_scores.shape[1])
        probe_count = 4 if self._has_independent_scores else 2
        unmasker = GradientUnmasker(self.module, create_capture, use_straight_through=False)
        logits = PerSampleModule(unmasker)(self.probes[:probe_count])
        scores = self._probe_scores[:probe_count]
        if captures_final_activation:
            has_activation = is_close(logits.sigmoid(), scores) or is_close(
                logits.softmax(1), scores
            )
        else:
            has_activation = is_nonlinear_activation(logits, scores)
        return create_capture if has_activation else None

    @cached_property
    def _traced_module(self) -> nn.Module | None:
        """An FX trace of a TorchScript network, whose ReLUs and rounding can be intercepted."""
        if not self._contains_layer(torch.jit.ScriptModule):
            return None
        # Tracing fails on data-dependent control flow, for example.
        with suppress(Exception), use_full_precision():
            traced: nn.Module = make_fx(self.module)(self.probes[:1])
            if is_close(PerSampleModule(traced)(self.probes), self._probe_scores):
                return traced
        return None

    @cached_property
    def _supports_batches(self) -> bool:
        with suppress(Exception), use_full_precision():
            return is_close(self.module(self.probes[:3]), self._probe_scores[:3])
        return False

    def _compute_probe_scores(self, name: str) -> Tensor:
        hint = (
            "It must map (B, 3, H, W) RGB in [0, 1] to (B, classes) logits. "
            f"Check {format_option('input_size')}"
        )
        if self.probes.device.type != "cpu":
            hint += f", or try {format_option('device', 'cpu')}"
        module = PerSampleModule(self.module)
        input_shape = tuple(self.probes[:1].shape)
        with (
            wrap_errors(f"{name} failed on input of shape {input_shape}", f"{hint}."),
            use_full_precision(),
        ):
            scores: Tensor = module(self.probes)
            DeferredChecks(name).check_output(scores.cpu())
            is_deterministic = is_close(module(self.probes[:1]), scores[:1])
        if not is_deterministic:
            raise UserError(
                f"{name} is not deterministic, so no result would be reproducible.\n"
                "Disable its noise or dropout."
            )
        return scores

    def _detect_output_activation(self) -> OutputActivation | None:
        if not _is_in_unit_interval(self._probe_scores):
            return None
        sums_to_one = (self._probe_scores.sum(1) - 1).abs().max() < OUTPUT_TOLERANCE
        if sums_to_one and not self._has_independent_scores:
            return "softmax"
        if not self._contains_layer(OpaqueModule):
            return "sigmoid" if self.capture_factory else None
        # Small logits may lie in [0, 1] by chance, but not for inputs that are far out of range.
        extreme_inputs = torch.cat([gain * (self.probes - 0.5) for gain in OUT_OF_RANGE_GAINS])
        extreme_scores = PerSampleModule(self.module)(extreme_inputs)
        return "sigmoid" if _is_in_unit_interval(extreme_scores) else None

    def _build_gradient_module(self, dtype: torch.dtype) -> nn.Module:
        # Captured logits precede the activation, so there is nothing to invert.
        head = InverseActivation() if self.capture_factory else self._inverse_activation
        unmasker = GradientUnmasker(
            self._traced_module or self.module, self.capture_factory, self.needs_straight_through
        )
        # The FX trace is specialised to a batch size of 1.
        per_sample = self._traced_module is not None
        return self._accelerate_module(nn.Sequential(unmasker, head), dtype, per_sample=per_sample)

    def _accelerate_module(
        self, module: nn.Module, dtype: torch.dtype, *, per_sample: bool = False
    ) -> nn.Module:
        if self._supports_batches and not per_sample:
            return accelerate_network(module, self.probes[:2], dtype)
        return PerSampleModule(accelerate_network(module, self.probes[:1], dtype))

    def _contains_layer(self, layer_type: type) -> bool:
        return any(isinstance(layer, layer_type) for layer in self.module.modules())


def _is_in_unit_interval(scores: Tensor) -> bool:
    return not ((scores < 0) | (scores > 1)).any()


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two outputs have one shape, and differ by at most `OUTPUT_TOLERANCE`."""
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= OUTPUT_TOLERANCE * actual.norm())
