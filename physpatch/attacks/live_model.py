"""The caller's own `nn.Module`s as an `AttackedModel`, which always has their current weights."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from physpatch.acceleration import create_frozen_copy
from physpatch.attacks.frozen_weights import FrozenWeightsMode
from physpatch.device import use_full_precision
from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.models.base import GradientMode
from physpatch.models.checks import NON_FINITE_GRADIENT, DeferredChecks
from physpatch.models.classes import ClassNames
from physpatch.models.classifier import TARGET_LOGIT_STD
from physpatch.models.gradient_check import (
    compute_margin_gradient,
    find_gradient_fault,
    select_check_images,
)
from physpatch.models.network import OUTPUT_TOLERANCE, create_probe_images
from physpatch.models.outputs import (
    CaptureFactory,
    FinalActivationCapture,
    GradientUnmasker,
    InverseActivation,
    LogitCapture,
    PerSampleModule,
    ScoreExtractor,
    is_nonlinear_activation,
)

log = logging.getLogger(__name__)


class LiveClassifier:
    """Runs `module` itself, where `Classifier` runs a frozen copy. See `use_evaluation_mode`.

    Attributes:
        class_count: The number of logits. `prepare_gradients` sets it.
        is_prepared: Whether the gradient check has passed.
        memory_format: The layout in which the module receives its input.
    """

    def __init__(self, module: nn.Module) -> None:
        # Its forward pass communicates, so it would deadlock if the ranks stop at different steps.
        self.module = module.module if isinstance(module, DistributedDataParallel) else module
        self.name = type(self.module).__name__
        self.class_count = 0
        self.checks = DeferredChecks(self.name)
        self._network = GradientUnmasker(ScoreExtractor(self.module), None, False)
        self._head = InverseActivation()
        self.is_prepared = False
        self.memory_format = torch.contiguous_format
        self._modifies_input = False
        self._weights_mode: FrozenWeightsMode | None = None

    def get_reference_tensor(self, images: Tensor) -> Tensor:
        """Return a tensor with the module's current device and dtype, or else `images`."""
        tensors = chain(self.module.parameters(), self.module.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), images)

    def __call__(self, images: Tensor) -> Tensor:
        """Return the `(B, classes)` logits, on the device of `images`."""
        inputs = images.to(self.get_reference_tensor(images))
        inputs = inputs.contiguous(memory_format=self.memory_format)
        if self._modifies_input:
            inputs = inputs.clone()
        logits: Tensor = self._head(self._run_network(inputs))
        return logits.to(images.device)

    @torch.no_grad()
    def prepare_gradients(self, images: Tensor) -> None:
        """Infer the output activation and run the gradient check, unless it has already passed."""
        if self.is_prepared:
            return
        check_images = select_check_images(images)
        with use_full_precision():
            logits = self._configure_forward(check_images)
            self.class_count = logits.shape[1]
            reference = self.get_reference_tensor(check_images.float())
            if reference.dtype.itemsize >= 4:
                self.is_prepared = self._check_gradient(check_images, logits)
                return
        # The rounding error of 16-bit weights exceeds the finite differences.
        float_copy = LiveClassifier(create_frozen_copy(self.module, reference.device))
        float_copy.prepare_gradients(check_images)
        self._network.use_straight_through = float_copy._network.use_straight_through
        self.is_prepared = float_copy.is_prepared

    @contextmanager
    def use_evaluation_mode(self, layer_type: type[nn.Module] = nn.Module) -> Iterator[None]:
        """Fix the weights for one attack, and restore each layer's own mode on exit.

        Args:
            layer_type: Only the layers of this type enter evaluation mode.
        """
        layers = [layer for layer in self.module.modules() if isinstance(layer, layer_type)]
        # Without a batch norm, the mode's overhead for each operator outweighs its saving.
        has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
        if has_batch_norm and not any(map(_is_compiled, layers)):
            self._weights_mode = FrozenWeightsMode()
        # `train` is not called, because a subclass may override it to change `requires_grad`.
        training_layers = [layer for layer in layers if getattr(layer, "training", False)]
        for layer in training_layers:
            layer.training = False
        try:
            yield
        finally:
            self._weights_mode = None
            for layer in training_layers:
                layer.training = True

    def _run_network(self, inputs: Tensor) -> Tensor:
        is_optimized = inputs.is_cpu and self.memory_format == torch.channels_last
        with self._weights_mode if is_optimized and self._weights_mode else nullcontext():
            scores: Tensor = self._network(inputs)
        return scores

    def _configure_forward(self, images: Tensor) -> Tensor:
        """Select the memory format and the logit capture, and return the logits of `images`."""
        self._network.create_capture = None
        self._network.use_straight_through = False
        self._head.activation = None
        inputs = images.to(self.get_reference_tensor(images))
        scores = None
        if inputs.is_cpu:
            # This layout is faster on the CPU, but a module that calls `view` may reject it.
            with suppress(RuntimeError):
                scores = self._run_probe(inputs, torch.channels_last)
        if scores is None:
            hint = f"It must map {format_option('images')} to (B, classes) logits."
            with wrap_errors(f"{self.name} failed on input of shape {tuple(images.shape)}", hint):
                scores = self._run_probe(inputs, torch.contiguous_format)
        scores = scores.cpu()
        self.checks.check_output(scores)
        self._network.create_capture = self._find_capture(inputs, scores)
        if self._network.create_capture:
            return self(images)
        if _is_distribution(scores):
            self._head.activation = "softmax"
        logits: Tensor = self._head(scores)
        return logits

    def _run_probe(self, inputs: Tensor, memory_format: torch.memory_format) -> Tensor:
        """Return the scores in `memory_format`, and record whether the input is modified."""
        self.memory_format = memory_format
        copied_inputs = inputs.clone(memory_format=memory_format)
        scores = self._run_network(copied_inputs)
        self._modifies_input = not copied_inputs.equal(inputs)
        return scores

    def _find_capture(self, inputs: Tensor, scores: Tensor) -> CaptureFactory | None:
        """Return the capture of the logits, if `scores` are an activation's output."""
        class_count = scores.shape[1]
        is_probability = bool(((scores >= 0) & (scores <= 1)).all())
        is_scripted = any(
            isinstance(layer, torch.jit.ScriptModule) for layer in self.module.modules()
        )
        is_compiled = any(map(_is_compiled, self.module.modules()))
        if is_compiled or (not is_probability and (is_scripted or class_count == 1)):
            return None
        capture_type = FinalActivationCapture if is_scripted or class_count == 1 else LogitCapture
        create_capture = partial(capture_type, class_count=class_count)
        unmasker = GradientUnmasker(self._network.network, create_capture, False)
        logits = PerSampleModule(unmasker)(inputs[:2].clone()).cpu()
        scores = scores[:2]
        if capture_type is FinalActivationCapture:
            has_activation = any(
                torch.allclose(activated, scores, atol=OUTPUT_TOLERANCE)
                for activated in (logits.sigmoid(), logits.softmax(1))
            )
        elif is_probability:
            # A softmax is almost linear on an untrained network's logits, and saturates later.
            has_activation = bool((scores.gather(1, logits.argsort(1)).diff() >= 0).all())
        else:
            # The similarity in this test has an absolute tolerance, which tiny logits are below.
            scale = logits.std().clamp_min(torch.finfo(logits.dtype).tiny)
            has_activation = is_nonlinear_activation(logits / scale, scores / scale)
        return create_capture if has_activation else None

    def _check_gradient(self, images: Tensor, logits: Tensor) -> bool:
        """Return whether the check passed, or False if a constant output makes it inconclusive."""
        logit_std = float(logits.std(1).mean())
        logit_scale = TARGET_LOGIT_STD / logit_std if logit_std > 0 else 1

        def compute_logits(inputs: Tensor) -> Tensor:
            return logit_scale * self(inputs)

        fault = find_gradient_fault(compute_logits, images)
        if fault is None:
            return True
        if self._has_constant_output(images, logits):
            log.warning("%s returns the same logits for every input.", self.name)
            return False
        if not torch.allclose(self(images), logits, atol=OUTPUT_TOLERANCE * logit_std):
            raise UserError(
                f"{self.name} is not deterministic in evaluation mode, so its gradient cannot be "
                f"checked.\nMove its noise or dropout to {format_option('transform')}."
            )
        gradient = compute_margin_gradient(self, images, logits.topk(2).indices)
        self.checks.check_condition(gradient.isfinite(), NON_FINITE_GRADIENT)
        self._network.use_straight_through = True
        with suppress(RuntimeError):
            if not compute_margin_gradient(self, images, logits.topk(2).indices).equal(gradient):
                fault = find_gradient_fault(compute_logits, images, is_quantized=True)
        if fault:
            raise UserError(
                f"{self.name} {fault}, so a failed attack would not show robustness.\n"
                f"Remove its detach or NumPy operations, or pass load_model(model, surrogate=...)."
            )
        return True

    def _has_constant_output(self, images: Tensor, logits: Tensor) -> bool:
        """Return whether the logits ignore the input, as those of a zero-initialised head do."""
        height, width = images.shape[2:]
        all_logits = torch.cat([logits, self(create_probe_images((width, height)))])
        variation = (all_logits - all_logits[0]).abs().max()
        is_constant = bool(variation <= OUTPUT_TOLERANCE * all_logits.abs().max())
        # An output that is detached from the input is a fault even if it is constant.
        with torch.enable_grad():
            inputs = images.clone().requires_grad_()
            outputs = self(inputs).sum()
            return (
                is_constant
                and outputs.requires_grad
                and torch.autograd.grad(outputs, inputs, allow_unused=True)[0] is not None
            )


class LiveEnsemble:
    """An `AttackedModel` of `LiveClassifier`s.

    Args:
        class_names: The names of the outputs, or None for the default ones.
    """

    def __init__(
        self, modules: Sequence[nn.Module], class_names: ClassNames | None, is_multi_label: bool
    ) -> None:
        self.members = [LiveClassifier(module) for module in modules]
        self.names = [member.name for member in self.members]
        self.task = "multi-label" if is_multi_label else "classify"
        self.is_prepared = False
        self._class_names = class_names

    @property
    def classes(self) -> ClassNames:
        return self._class_names or ClassNames.create_default(self.members[0].class_count)

    def forward(self, images: Tensor, /, gradient_mode: GradientMode = "fast") -> list[Tensor]:
        with use_full_precision() if gradient_mode == "precise" else nullcontext():
            return [member(images) for member in self.members]

    @torch.no_grad()
    def predict(self, images: Tensor, /) -> list[Tensor]:
        outputs = zip(self.members, self.forward(images, "precise"), strict=True)
        return [member.checks.check_output(logits) for member, logits in outputs]

    def require_finite_passes(self) -> None:
        """Check the outputs of `predict`. The attack loop checks its own losses and gradients."""
        for member in self.members:
            member.checks.raise_failures()

    def prepare_gradients(self, images: Tensor) -> Self:
        """Check each member, and return `self`. See `LiveClassifier.prepare_gradients`."""
        for member in self.members:
            member.prepare_gradients(images)
        class_counts = {member.class_count for member in self.members}
        if len(class_counts) > 1:
            raise UserError(
                f"The modules in {format_option('model')} have {sorted(class_counts)} outputs.\n"
                "An ensemble needs the same classes in the same order."
            )
        if self._class_names and class_counts != {len(self._class_names)}:
            raise UserError(
                f"{self.names[0]} has {class_counts.pop()} outputs but {len(self._class_names)} "
                f"class names.\nIn {format_option('classes')}, list one name per output, in order."
            )
        self.is_prepared = all(member.is_prepared for member in self.members)
        return self

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """Enter `LiveClassifier.use_evaluation_mode` for every member."""
        with ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member.use_evaluation_mode())
            yield


def _is_compiled(layer: nn.Module) -> bool:
    """Return whether `layer` is from `torch.compile`, or had its `compile` method called."""
    return hasattr(layer, "_orig_mod") or layer._compiled_call_impl is not None


def _is_distribution(scores: Tensor) -> bool:
    sums_to_one = (scores.sum(1) - 1).abs().max() < OUTPUT_TOLERANCE
    return scores.shape[1] > 1 and bool(sums_to_one and (scores >= 0).all())
