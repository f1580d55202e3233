"""An image classifier with exact predictions and fast, validated gradients."""

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from physpatch.device import get_inference_batch_size, run_in_batches, use_full_precision
from physpatch.errors import UserError, format_option
from physpatch.models.base import GradientMode, ModelSpec, NetworkModel
from physpatch.models.bpda import SmoothReLUMode
from physpatch.models.classes import ClassNames
from physpatch.models.gradient_check import (
    compute_margin_gradient,
    find_gradient_fault,
    select_check_images,
)
from physpatch.models.network import ClassifierNetwork, compute_signature

# The optimisers' margins assume a typical logit scale. If the logits' standard deviation is
# outside this range, `forward` rescales them to `TARGET_LOGIT_STD`.
MIN_LOGIT_STD = 0.2
MAX_LOGIT_STD = 100
TARGET_LOGIT_STD = 2

MAX_BYTE_RANGE_STD = 0.02  # A normalisation with a smaller std produces inputs of about 0 to 255.
VARIATION_IMAGE_COUNT = 8
MIN_OUTPUT_VARIATION = 0.04  # The variation of the logits between images, relative to their norm.
TIE_BREAK_MARGIN = 1e-4  # Relative to the top logit.
MIN_FAST_GRADIENT_COSINE = 0.5  # Between the bfloat16 and the float32 gradient.
# If the gradient is infinite at 0 or 1, inputs are clamped this far inside the range. At this value
# the slope of a square root equals its slope over the first 8-bit level.
INPUT_CLAMP_MARGIN = 1e-3


class Classifier(NetworkModel[Tensor]):
    """Maps `(B, 3, H, W)` RGB in [0, 1] to `(B, classes)` logits. The weights load on first use."""

    def __init__(self, spec: ModelSpec, device: torch.device, multi_label: bool = False) -> None:
        super().__init__(spec, device)
        if spec.classes is not None and len(spec.classes) < 2:
            raise UserError(
                f"{self.name} is a classifier, but has only one class name.\n"
                f"In {format_option('classes')}, list one name per output, or two names for a "
                "single logit."
            )
        self.task = "multi-label" if multi_label else "classify"
        # `prepare_gradients` sets these on its copy.
        self._clamps_inputs = False
        self._requires_float32 = False

    @cached_property
    def classes(self) -> ClassNames:
        return self.spec.classes or ClassNames.create_default(self._variants.probe_logits.shape[1])

    @property
    def network(self) -> nn.Module:
        return self._variants.module

    @cached_property
    def signature(self) -> list[float]:
        return compute_signature(self._variants.probe_logits)

    @torch.no_grad()
    def run_inference(self, images: Tensor) -> Tensor:
        with use_full_precision():
            module = self._variants.inference_module
            batch_logits = run_in_batches(
                lambda batch: self._run_module(module, images[batch]),
                max(len(images), 1),  # An empty batch gives `(0, classes)` logits.
                get_inference_batch_size(self.device),
            )
        return _break_ties(torch.cat(batch_logits))

    def forward(self, images: Tensor, gradient_mode: GradientMode = "fast") -> Tensor:
        if gradient_mode == "precise":
            with use_full_precision():
                return self._run_with_gradients(self._variants.precise_module, images)
        with SmoothReLUMode() if gradient_mode == "smooth" else nullcontext():
            return self._run_with_gradients(self._fast_module, images)

    def get_layers(self) -> Iterable[nn.Module]:
        return self._fast_module.modules()

    def validate_outputs(self, images: Tensor) -> None:
        probe_logits = self._variants.probe_logits
        logit_std = probe_logits.std(1).mean()
        statistics = self.spec.statistics
        has_byte_range_input = statistics and min(statistics[1]) < MAX_BYTE_RANGE_STD
        if has_byte_range_input and logit_std > MAX_LOGIT_STD / 2:
            raise UserError(
                f"{self.name} returns logits of about {logit_std:.0f}, so its input is probably "
                f"far too large.\nTry {format_option('normalize', 'imagenet')} or "
                f"{format_option('normalize', 'none')}."
            )
        if not _is_constant_output(probe_logits):
            return
        logits = self.predict(images[:VARIATION_IMAGE_COUNT]).cpu()
        if _is_constant_output(torch.cat([probe_logits, logits])):
            raise UserError(
                f"{self.name} predicts the same class for every input, so no success rate can be "
                "measured.\nCheck its weights, or try another normalisation, such as "
                f"{format_option('normalize', '0-255')}."
            )

    def prepare_gradients(self, images: Tensor) -> Self:
        if self._is_prepared:
            return self
        self.validate_outputs(images)  # This builds `_variants`, so the copy shares it.
        prepared = copy.copy(self)
        prepared._configure_gradients(select_check_images(images))
        return prepared

    @cached_property
    def _variants(self) -> ClassifierNetwork:
        variants = ClassifierNetwork(
            self.name, self.spec, self.device, is_multi_label=self.task == "multi-label"
        )
        output_count = variants.probe_logits.shape[1]
        classes = self.spec.classes
        if classes is not None and len(classes) != output_count:
            raise UserError(
                f"{self.name} has {output_count} outputs but {len(classes)} class names.\n"
                f"In {format_option('classes')}, list exactly one name per output, in order."
            )
        return variants

    @property
    def _fast_module(self) -> nn.Module:
        variants = self._variants
        return variants.precise_module if self._requires_float32 else variants.fast_module

    @cached_property
    def _logit_scale(self) -> float:
        """The factor that brings the differentiable logits into the typical range."""
        variants = self._variants
        if variants.capture_factory:
            logits = self._run_module(variants.precise_module, variants.probes)
        else:
            logits = variants.probe_logits
        logit_std = float((logits.abs() if self.task == "multi-label" else logits.std(1)).mean())
        if logit_std == 0 or MIN_LOGIT_STD < logit_std < MAX_LOGIT_STD:
            return 1
        return TARGET_LOGIT_STD / logit_std

    def _configure_gradients(self, images: Tensor) -> None:
        """Check the gradient at `images`, and select the input clamp and the precision in place."""
        variants = self._variants
        top_classes = variants.probe_logits[:1].topk(2).indices
        # A probe has a black pixel, at which a root or a logarithm has an infinite gradient.
        probe_gradient = compute_margin_gradient(
            partial(self._run_module, variants.precise_module),
            variants.probes[:1].cpu(),
            top_classes,
        )
        self._clamps_inputs = not probe_gradient.isfinite().all()

        precise_forward = partial(self.forward, gradient_mode="precise")
        is_quantized = variants.needs_straight_through
        if fault := find_gradient_fault(precise_forward, images, is_quantized=is_quantized):
            raise UserError(
                f"{self.name} {fault}, so a failed attack would not show robustness.\n"
                f"Set {format_option('surrogate')} to a version of the model without detach, "
                "NumPy or int8 operations."
            )
        if variants.fast_module is not variants.precise_module:
            precise_gradient = compute_margin_gradient(precise_forward, images[:1], top_classes)
            fast_gradient = compute_margin_gradient(self.forward, images[:1], top_classes)
            cosine = torch.cosine_similarity(
                precise_gradient.flatten(), fast_gradient.flatten(), 0, eps=1e-30
            )
            self._requires_float32 = not cosine > MIN_FAST_GRADIENT_COSINE
        self._is_prepared = True

    def _run_with_gradients(self, module: nn.Module, images: Tensor) -> Tensor:
        if self._clamps_inputs:
            clamped = images.clamp(INPUT_CLAMP_MARGIN, 1 - INPUT_CLAMP_MARGIN)
            images = images + (clamped - images).detach()
        return self._logit_scale * self._run_module(module, self._checks.check_gradient(images))

    def _run_module(self, module: nn.Module, images: Tensor) -> Tensor:
        """Return the logits. Images with another model's input size are resized, not cropped."""
        width, height = self.preprocessing.size
        if images.shape[2:] != (height, width):
            images = F.interpolate(images, (height, width), mode="bilinear", antialias=True)
        return self._checks.check_output(module(images.to(self.device)).to(images.device))


def _break_ties(logits: Tensor) -> Tensor:
    """Increase the first of tied top logits, so that the `argmax` class has a positive margin."""
    top_logits, top_classes = logits.max(1, keepdim=True)
    is_tied = (logits == top_logits).sum(1, keepdim=True) > 1
    increased_logits = top_logits + TIE_BREAK_MARGIN * top_logits.abs().clamp_min(1)
    return logits.scatter(1, top_classes, torch.where(is_tied, increased_logits, top_logits))


def _is_constant_output(logits: Tensor) -> bool:
    """Return whether all rows of `(B, classes)` logits have one top class and similar values."""
    centered = logits - logits.mean(1, keepdim=True)
    variation = (centered - centered.mean(0)).norm() / centered.norm().clamp_min(1e-30)
    return len(logits.argmax(1).unique()) == 1 and bool(variation < MIN_OUTPUT_VARIATION)
