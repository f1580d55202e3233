"""`PatchAdversary`: a persistent bank of patches, for adversarial training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from physpatch.attacks.arguments import parse_class_indices
from physpatch.attacks.live_model import LiveClassifier
from physpatch.config import DEFAULT_HARDENING, Range, Settings, TransformRanges
from physpatch.eot.batch_eot import BatchEOT
from physpatch.errors import UserError, format_option
from physpatch.hardening.patch_bank import (
    ADVERSARY_RANGES,
    compute_patch_px,
    sample_image_patches,
    sample_random_patches,
)
from physpatch.imaging.validation import require_callable, validate_images
from physpatch.objectives.classification import Misclassification
from physpatch.optim import compute_gradient
from physpatch.rng import make_generator

# It takes the unwrapped model, the patched images and their labels, and returns the training loss.
TrainingLoss = Callable[[nn.Module, Tensor, Any], Tensor]

PATCHES_PER_CLASS = 2
MAX_BANK_SIZE = 512  # With more classes than this allows, several classes share their patches.
SHARED_BANK_SIZE = 32  # This applies with a custom loss, whose labels need not be classes.


class AdversarySettings(Settings):
    """The keywords of `PatchAdversary` that control the update."""

    steps: int = Field(ge=0)
    step_size: float = Field(gt=0, le=1)
    reset_probability: float = Field(ge=0, le=1)
    reset_to_images: bool


class PatchAdversary:
    """Patches each batch of a training loop, with patches that adapt to the model as it trains.

    A call draws a patch of its class for each image, renders it through EOT, and takes a gradient
    step on it. The patches persist between calls, so those steps accumulate to a strong attack.
    The model's mode, batch-norm statistics and parameter gradients are unchanged.

    Args:
        model: The module in training, from `(B, 3, H, W)` images in [0, 1] to logits. Under
            `DistributedDataParallel`, each process has its own bank, and none communicates.
        scale: The range of the patches' widths, as a fraction of the images' short side.
        steps: The number of gradient steps in each call.
        step_size: The change to each pixel in a step.
        reset_probability: The probability that a drawn patch restarts from random colours.
        reset_to_images: Whether patches start from random crops of the batch's images instead.
        loss: For a detector or any other task, `loss(model, images, labels)` is the scalar to
            maximise. `labels` may then be of any type.
        seed: The default is drawn from torch's global generator.
        ranges: Other fields of `physpatch.config.TransformRanges`. By default the images are not
            zoomed, so their boxes and masks stay valid.

    Example:
        >>> adversary = physpatch.PatchAdversary(model, scale=(0.2, 0.4))
        >>> inputs = torch.cat([images, adversary(images, labels)])
        >>> loss = criterion(model(inputs), labels.repeat(2))
    """

    def __init__(
        self,
        model: nn.Module,
        scale: Range = DEFAULT_HARDENING.scale,
        *,
        steps: int = 1,
        step_size: float = 0.12,
        reset_probability: float = 0.02,
        reset_to_images: bool = False,
        loss: TrainingLoss | None = None,
        seed: int | None = None,
        **ranges: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UserError(
                f"model has type {type(model).__name__}.\nPass the nn.Module that you are "
                "training. The result of load_model is a frozen copy."
            )
        require_callable(loss, "loss")
        self._settings = AdversarySettings(
            steps=steps,
            step_size=step_size,
            reset_probability=reset_probability,
            reset_to_images=reset_to_images,
        )
        self._classifier = LiveClassifier(model)
        self._loss = loss
        self._eot = BatchEOT(TransformRanges(**ADVERSARY_RANGES | ranges, scale=scale))
        if seed is None:
            seed = int(torch.randint(2**31, ()))
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self._generator = make_generator("adversary", seed, rank)
        # The first call creates the bank, once the class count and the image size are known.
        self._patches = torch.zeros(0)

    def __call__(self, images: Tensor, labels: Any) -> Tensor:
        """Update the bank, and return patched images with no gradient history.

        Args:
            images: `(B, 3, H, W)` floats in [0, 1]. The result has their shape, dtype and device.
            labels: `(B,)` class indices, or whatever `loss` takes.
        """
        validate_images(images, "images")
        with torch.inference_mode(False), torch.no_grad(), self._freeze_model():
            images = images.detach().clone()
            if self._loss is None:
                with torch.autocast(images.device.type, enabled=False):
                    self._classifier.prepare_gradients(images)
                labels = parse_class_indices(labels, "labels", images, self._classifier.class_count)
            return self._attack_batch(images, labels)

    def __repr__(self) -> str:
        return f"PatchAdversary({self._classifier.name}, scale={self._eot.ranges.scale})"

    def state_dict(self) -> dict[str, Tensor]:
        """Return the `(N, 3, h, w)` bank as `patches`, and the state of its `generator`."""
        return {"patches": self._patches.clone(), "generator": self._generator.get_state()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._patches = state["patches"].clone()
        self._generator.set_state(state["generator"].cpu())

    def _attack_batch(self, images: Tensor, labels: Any) -> Tensor:
        if not len(self._patches):
            self._patches = self._create_bank(images)
        self._patches = self._patches.to(images.device)
        # Images that draw the same patch add their gradients.
        bank_indices, image_indices = self._draw_indices(images, labels).unique(return_inverse=True)
        patches = self._reset_randomly(self._patches[bank_indices], images)
        views = self._eot.sample_views(patches, images, self._generator)

        def render_images(patches: Tensor) -> Tensor:
            return self._eot.render_views(patches.index_select(0, image_indices), images, views)

        def compute_loss(patches: Tensor) -> Tensor:
            return self._compute_loss(render_images(patches), labels)

        for _ in range(self._settings.steps):
            gradient = compute_gradient(compute_loss, patches)
            direction = gradient.nan_to_num().sign()  # float16 may overflow.
            patches = (patches + self._settings.step_size * direction).clamp(0, 1)
        self._patches[bank_indices] = patches
        return render_images(patches)

    def _create_bank(self, images: Tensor) -> Tensor:
        size = SHARED_BANK_SIZE
        if self._loss is None:
            size = min(PATCHES_PER_CLASS * self._classifier.class_count, MAX_BANK_SIZE)
        side_px = compute_patch_px(self._eot.ranges, images)
        return self._sample_patches(size, side_px, images)

    def _sample_patches(self, count: int, side_px: int, images: Tensor) -> Tensor:
        if self._settings.reset_to_images:
            return sample_image_patches(images, count, side_px, self._generator)
        return sample_random_patches(count, side_px, self._generator)

    def _draw_indices(self, images: Tensor, labels: Any) -> Tensor:
        """Return the `(B,)` index in the bank of each image's patch."""
        bank_size = len(self._patches)
        choice_count = bank_size if self._loss else PATCHES_PER_CLASS
        choices = torch.randint(choice_count, (len(images),), generator=self._generator)
        first_indices: Tensor | int = 0 if self._loss else PATCHES_PER_CLASS * labels
        return (first_indices + choices.to(images.device)) % bank_size

    def _reset_randomly(self, patches: Tensor, images: Tensor) -> Tensor:
        """Replace a few of `patches`, so that the bank does not settle in one local optimum."""
        draws = torch.rand(len(patches), 1, 1, 1, generator=self._generator)
        is_reset = (draws < self._settings.reset_probability).to(patches.device)
        random_patches = self._sample_patches(len(patches), patches.shape[3], images)
        return torch.where(is_reset, random_patches.to(patches), patches)

    def _compute_loss(self, images: Tensor, labels: Any) -> Tensor:
        if self._loss is None:
            # Unlike cross-entropy, the margin keeps its gradient when the model is confident.
            logits = self._classifier(images)
            return Misclassification(labels).compute_margin(logits, soft=True).sum()
        loss = self._loss(self._classifier.module, images, labels)
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            raise UserError(
                f"The result of {format_option('loss')} has no gradient, so the patches would "
                "never change.\nReturn the training loss as a tensor, without detach or item."
            )
        return loss.sum()

    @contextmanager
    def _freeze_model(self) -> Iterator[None]:
        """Stop the running statistics, and stop autocast from caching weights with no gradient.

        A detector computes its loss only in training mode, so a custom loss keeps that mode in
        all but the normalisation layers.
        """
        was_cache_enabled = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with self._classifier.use_evaluation_mode(_NormBase if self._loss else nn.Module):
                yield
        finally:
            torch.set_autocast_cache_enabled(was_cache_enabled)
