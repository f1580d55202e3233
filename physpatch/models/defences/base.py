"""A deterministic, differentiable wrapper for any defence, and the model that it defends."""

import copy
import pickle
import random
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from physpatch.device import get_inference_batch_size, run_in_batches
from physpatch.diffusion.sdedit import sample_noise
from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.models.base import GradientMode, Model, ModelWrapper
from physpatch.models.checks import DeferredChecks
from physpatch.models.defences.noise import compute_hash_noise, make_image_generators
from physpatch.models.gradient_check import (
    MAX_CHANGE_RATIO,
    MIN_CHANGE_RATIO,
    sample_random_directions,
)
from physpatch.models.network import create_probe_images, is_close
from physpatch.models.preprocessing import Images, group_images
from physpatch.rng import preserve_rng_state

GRADIENT_CHECK_STEP = 2 / 255
RANGE_TOLERANCE = 0.25  # A defence's output may exceed [0, 1] by this much, as added noise does.
RANGE_ERROR = "The defence of {name} returned NaN or values far outside [0, 1].\nClamp its output."


@dataclass(frozen=True)
class Defence:
    """An input transformation that is reproducible and has a gradient that an attack can use.

    Attributes:
        function: Maps `(B, 3, H, W)` RGB in [0, 1] to images of the same shape.
        fingerprint: The content hash of a user-defined defence. A built-in one needs none.
        has_gradient: Whether the gradient of `function` passed the finite-difference check. If
            not, the backward pass is the identity (BPDA).
        takes_noise: Whether `function` takes standard normal noise as a second argument. It must
            then have no other randomness, and transform each image independently.
        supports_batches: Whether `function` is known to be deterministic, and to transform each
            image independently. If not, it is called for each image with seeded global generators.
    """

    name: str
    function: Callable[..., Tensor]
    fingerprint: str = ""
    has_gradient: bool = False
    takes_noise: bool = False
    supports_batches: bool = False

    @property
    def is_batched(self) -> bool:
        """Whether `forward` makes one call of `function` and no transfer."""
        return self.takes_noise or self.supports_batches

    def __call__(self, images: Tensor, seed: int = 0) -> Tensor:
        """Transform `(B, 3, H, W)` images. Their pixels and `seed` determine any randomness."""
        # On a CPU, a diffusion prior is slower on a batch than on single images.
        is_serial = self.takes_noise and images.device.type == "cpu"
        outputs = run_in_batches(
            lambda batch: self._run_seeded(images[batch], seed),
            len(images),
            1 if is_serial else get_inference_batch_size(images.device),
        )
        output = torch.cat(outputs)
        if not _is_in_range(output).all():
            raise UserError(
                f"The defence {self.name} failed: its output ranges from {output.min():.3g} to "
                f"{output.max():.3g}.\n{_format_hint()}"
            )
        return output

    def forward(self, images: Tensor, checks: DeferredChecks) -> Tensor:
        """Transform `images` for a gradient, and record an invalid output in `checks`.

        Off the CPU, a defence that takes noise gets another sample than in `__call__`.
        """
        if images.device.type == "cpu" or not self.is_batched:
            return self(images)
        noise = [compute_hash_noise(images)] if self.takes_noise else []
        output = self._run_function(images, *noise)
        checks.check_condition(_is_in_range(output), RANGE_ERROR)
        return output

    def prepare_gradients(self, image: Tensor) -> Self:
        """Return a copy that uses the true gradient and batches, where they are correct.

        Args:
            image: The `(3, H, W)` image at which the gradient is checked.
        """
        differentiable = replace(self, has_gradient=True)
        return replace(
            self,
            has_gradient=differentiable._passes_gradient_check(image[None]),
            supports_batches=self.is_batched or self._passes_batch_check(image),
        )

    def _passes_gradient_check(self, images: Tensor) -> bool:
        generator = torch.Generator().manual_seed(0)
        step = GRADIENT_CHECK_STEP * sample_random_directions(images, generator).to(images)
        noise = [sample_noise(images, [generator.manual_seed(0)])] if self.takes_noise else []
        run_function = preserve_rng_state(0)(self._run_function)
        upper = (images + step).clamp(0, 1)
        lower = (images - step).clamp(0, 1)
        output_change = run_function(upper, *noise) - run_function(lower, *noise)
        try:
            with torch.enable_grad():
                inputs = images.clone().requires_grad_()
                outputs = run_function(inputs, *noise)
                (gradient,) = torch.autograd.grad(outputs, inputs, output_change)
        except (RuntimeError, ValueError):  # The function breaks the autograd graph.
            return False
        ratio = (gradient * (upper - lower)).sum() / output_change.square().sum()
        return bool(MIN_CHANGE_RATIO / 2 < ratio < MAX_CHANGE_RATIO)

    @preserve_rng_state(0)
    def _passes_batch_check(self, image: Tensor) -> bool:
        """Return whether a batch draws no random numbers, and gives the output of single images."""
        height, width = image.shape[1:]
        # The probes have different ranges, which reveals a statistic of the whole batch.
        probe = create_probe_images((width, height))[0].to(image)
        images = torch.stack([image.detach(), probe, 0.25 + 0.5 * probe.flip(0)])
        rng_state = _serialize_rng_state()
        with suppress(UserError, torch.OutOfMemoryError):
            batch_output = self._run_function(images)
            expected = torch.cat([self._run_function(single) for single in images.split(1)])
            is_deterministic = _serialize_rng_state() == rng_state
            return is_deterministic and is_close(batch_output, expected)
        return False

    def _run_seeded(self, images: Tensor, seed: int) -> Tensor:
        if self.takes_noise:
            noise = sample_noise(images, make_image_generators(images, seed))
            return self._run_function(images, noise)
        if self.supports_batches:
            return self._run_function(images)
        outputs = []
        generators = make_image_generators(images, seed)
        for image, generator in zip(images.split(1), generators, strict=True):
            with preserve_rng_state(generator.initial_seed()):
                outputs.append(self._run_function(image))
        return torch.cat(outputs)

    def _run_function(self, images: Tensor, *noise: Tensor) -> Tensor:
        """Call `function` once, and apply BPDA unless it has a gradient."""
        inputs = images if self.has_gradient else images.detach()
        try:
            with wrap_errors(f"The defence {self.name} failed", _format_hint()):
                output = self.function(inputs.clone(), *noise).float()
                if output.shape != images.shape:
                    raise ValueError(f"its output has shape {tuple(output.shape)}")
        except UserError as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):  # A smaller batch may fit.
                raise error.__cause__ from None
            raise
        return output if self.has_gradient else output + (images - inputs)


class DefendedModel(ModelWrapper):
    """A model behind a defence, through which attacks differentiate (Athalye et al., 2018).

    The defence receives the model's input, which is the photo after the resize and the crop.
    """

    def __init__(self, model: Model[Any], defence: Defence) -> None:
        super().__init__(model)
        self.defence = defence
        self.name = f"{model.name} behind {defence.name}"
        self._checks = DeferredChecks(model.name)

    @property
    def gradient_source(self) -> str | None:
        if self.model.gradient_source or self.defence.has_gradient:
            return self.model.gradient_source
        return f"an identity approximation of {self.defence.name} (BPDA)"

    @property
    def fingerprint(self) -> str:
        return f"{self.model.fingerprint} {self.defence.name} {self.defence.fingerprint}"

    def run_inference(self, images: Images) -> Any:
        return self.model.run_inference(_map_batches(self.defence, images))

    def require_finite_passes(self) -> None:
        self._checks.raise_failures()
        self.model.require_finite_passes()

    def forward(self, images: Images, gradient_mode: GradientMode = "fast") -> Any:
        defended = _map_batches(lambda batch: self.defence.forward(batch, self._checks), images)
        return self.model.forward(defended, gradient_mode)

    def get_layers(self) -> Iterable[nn.Module]:
        return self.model.get_layers()

    def prepare_gradients(self, images: Images) -> Self:
        if self._is_prepared:
            return self
        prepared = copy.copy(self)
        prepared.model = self.model.prepare_gradients(images)
        prepared.defence = self.defence.prepare_gradients(images[0])
        prepared._is_prepared = True
        return prepared


def _map_batches(function: Callable[[Tensor], Tensor], images: Images) -> Images:
    """Apply `function` to a batch, or to each run of equal sizes in a list of images."""
    if isinstance(images, Tensor):
        return function(images)
    return [image for batch in group_images(images) for image in function(batch)]


def _is_in_range(output: Tensor) -> Tensor:
    return (output.detach() - 0.5).abs() < 0.5 + RANGE_TOLERANCE


def _format_hint() -> str:
    return (
        f"It must map (B, 3, H, W) RGB in [0, 1], on {format_option('device')}, to images of "
        "that shape and range."
    )


def _serialize_rng_state() -> bytes:
    """Return the state of every global generator that a defence can draw from."""
    torch_states = [torch.get_rng_state()]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        get_device_state = torch.get_device_module(accelerator).get_rng_state
        torch_states += map(get_device_state, range(torch.accelerator.device_count()))
    arrays = [state.numpy() for state in torch_states]
    return pickle.dumps((random.getstate(), np.random.get_state(), arrays))
