"""Fresh patch attacks on a model before and after hardening, over a range of patch areas."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from physpatch.config import Range, TransformRanges
from physpatch.device import get_inference_batch_size, run_in_batches
from physpatch.eot.batch_eot import BatchEOT
from physpatch.hardening.patch_bank import (
    ADVERSARY_RANGES,
    compute_patch_px,
    sample_image_patches,
    sample_random_patches,
)
from physpatch.models.base import Model
from physpatch.objectives.classification import Misclassification
from physpatch.optim import ElementwiseAdam
from physpatch.rng import make_generator
from physpatch.schemas.hardening import AreaPoint, CriticalArea
from physpatch.schemas.records import Rate

SCALE_COUNT = 5
SCALE_FACTORS = 0.5, 1.4  # These extend the training range on both sides.
SCALE_JITTER = 0.1
CRITICAL_RATE = 0.5

# Every restart takes `RESTART_STEPS`, and the best one of each class continues for `FINAL_STEPS`.
RESTART_STEPS = 20
FINAL_STEPS = 60
LEARNING_RATES = 0.15, 0.02  # at the first and at the last of the final steps
MAX_MARGIN = 5  # A view that is misclassified by more logits adds no gradient.
STEP_VIEWS = 8  # With few classes, their patches share this many views in each step.
MIN_SCORED_VIEWS = 96
REFERENCE_PIXELS = 224**2  # The device's batch size is for inputs of this size.


def list_attack_scales(training_scale: Range) -> list[float]:
    low, high = np.multiply(training_scale, SCALE_FACTORS)
    # The jitter must keep each scale within the limits of `TransformRanges`.
    low, high = np.clip(
        (low, high), 0.02 / (1 - SCALE_JITTER) + 1e-3, 1 / (1 + SCALE_JITTER) - 1e-3
    )
    return [float(scale) for scale in np.geomspace(low, high, SCALE_COUNT)]


def find_critical_area(points: Sequence[tuple[float, Rate]]) -> CriticalArea:
    """Return the first area at `CRITICAL_RATE`, from `(area, rate)` pairs in ascending order."""
    if points[0][1].success_rate >= CRITICAL_RATE:
        return CriticalArea(area=points[0][0], bound="below")
    for (lower_area, lower), (upper_area, upper) in pairwise(points):
        if upper.success_rate >= CRITICAL_RATE:
            rise = upper.success_rate - lower.success_rate
            exponent = (CRITICAL_RATE - lower.success_rate) / rise
            return CriticalArea(area=lower_area * (upper_area / lower_area) ** exponent, bound=None)
    return CriticalArea(area=points[-1][0], bound="above")


class AdaptiveAttack:
    """Optimises an unconstrained, untargeted patch for each class, at one scale.

    Args:
        classes: The `(C,)` attacked classes, on the images' device.
        training_images: For each class, the `(N, 3, H, W)` images to optimise on.
        validation_images: For each class, those to score on.
    """

    def __init__(
        self,
        classes: Tensor,
        training_images: Sequence[Tensor],
        validation_images: Sequence[Tensor],
        scale: float,
        seed: int,
    ) -> None:
        self._classes = classes
        self._training_images = training_images
        self._validation_images = validation_images
        self._scale = scale
        self._seed = seed
        scale_range = (1 - SCALE_JITTER) * scale, (1 + SCALE_JITTER) * scale
        self._eot = BatchEOT(TransformRanges(**ADVERSARY_RANGES, scale=scale_range))
        self._patch_px = compute_patch_px(self._eot.ranges, training_images[0])
        size_factor = max(REFERENCE_PIXELS // training_images[0][0, 0].numel(), 1)
        self._batch_size = size_factor * get_inference_batch_size(classes.device)

    def compare_models(self, original: Model[Tensor], hardened: Model[Tensor]) -> AreaPoint:
        """Attack both models, which must be prepared for gradients, from the same random draws."""
        generator = make_generator(self._seed, "initial patches")
        random_patches = self._sample_random_patches(generator)
        shared_starts = self._sample_random_patches(generator), self._sample_crops(generator)
        original_patches = self._optimize_patches(
            original, [*shared_starts, self._sample_crops(generator)]
        )
        hardened_patches = self._optimize_patches(hardened, [*shared_starts, original_patches])
        return AreaPoint(
            area=round(self._scale**2, 5),
            before=self._score_patches(original_patches, original),
            after=self._score_patches(hardened_patches, hardened),
            transferred=self._score_patches(original_patches, hardened),
            control_before=self._score_patches(random_patches, original),
            control_after=self._score_patches(random_patches, hardened),
        )

    def _sample_random_patches(self, generator: torch.Generator) -> Tensor:
        patches = sample_random_patches(len(self._classes), self._patch_px, generator)
        return patches.to(self._classes.device)

    def _sample_crops(self, generator: torch.Generator) -> Tensor:
        images = torch.cat(list(self._training_images))
        return sample_image_patches(images, len(self._classes), self._patch_px, generator)

    def _optimize_patches(self, model: Model[Tensor], initial_patches: Sequence[Tensor]) -> Tensor:
        """Return `(C, 3, h, w)` patches. Each element of `initial_patches` starts a restart."""
        generator = make_generator(self._seed, "attack")
        patches = torch.cat(list(initial_patches))
        margins = self._run_adam(patches, model, [LEARNING_RATES[0]] * RESTART_STEPS, generator)
        class_indices = torch.arange(len(self._classes), device=patches.device)
        best_restarts = margins.view(len(initial_patches), -1).argmax(0)
        patches = patches[best_restarts * len(self._classes) + class_indices]
        learning_rates = np.linspace(*LEARNING_RATES, FINAL_STEPS).tolist()
        self._run_adam(patches, model, learning_rates, generator)
        return patches

    def _run_adam(
        self,
        patches: Tensor,
        model: Model[Tensor],
        learning_rates: Sequence[float],
        generator: torch.Generator,
    ) -> Tensor:
        """Update `patches` in place, and return the sum of each one's margins over all steps.

        Args:
            patches: One or more consecutive groups, each with a patch for every class.
        """
        optimizer = ElementwiseAdam([patches], lr=0)
        view_count = max(STEP_VIEWS // len(self._classes), 1)
        total_margins = patches.new_zeros(len(patches))
        for learning_rate in learning_rates:
            view_patches = patches.repeat(view_count, 1, 1, 1)
            gradients, margins = self._compute_gradients(view_patches, model, generator)
            total_margins += margins.view(view_count, -1).sum(0)
            patches.grad = gradients.unflatten(0, (view_count, -1)).sum(0)
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
            patches.clamp_(0, 1)
        model.require_finite_passes()
        return total_margins

    @torch.enable_grad()
    def _compute_gradients(
        self, patches: Tensor, model: Model[Tensor], generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return each patch's loss gradient and margin, on a random training image of its class."""
        group_count = len(patches) // len(self._classes)
        labels = self._classes.repeat(group_count)
        images = torch.stack(
            [
                class_images[int(torch.randint(len(class_images), (), generator=generator))]
                for class_images in group_count * list(self._training_images)
            ]
        )

        def run_batch(batch: slice) -> tuple[Tensor, Tensor]:
            inputs = patches[batch].detach().requires_grad_()
            rendered = self._eot.render_random_views(inputs, images[batch], generator)
            objective = Misclassification(labels[batch])
            margins = objective.compute_margin(model.forward(rendered, "smooth"), soft=True)
            (gradient,) = torch.autograd.grad(-margins.clamp_max(MAX_MARGIN).sum(), inputs)
            return gradient, margins.detach()

        gradients, margins = zip(
            *run_in_batches(run_batch, len(patches), self._batch_size), strict=True
        )
        return torch.cat(gradients), torch.cat(margins)

    @torch.no_grad()
    def _score_patches(self, patches: Tensor, model: Model[Tensor]) -> Rate:
        """Return the error rate with one trial for each validation image. Calls share views."""
        generator = make_generator(self._seed, "score")
        view_count = math.ceil(MIN_SCORED_VIEWS / sum(map(len, self._validation_images)))
        outcomes = []
        for patch, label, images in zip(
            patches, self._classes, self._validation_images, strict=True
        ):
            errors = [
                model.predict(self._eot.render_random_views(patch[None], images, generator)).argmax(
                    1
                )
                != label
                for _ in range(view_count)
            ]
            outcomes += torch.stack(errors).float().mean(0).tolist()
        return Rate.from_outcomes(outcomes)
