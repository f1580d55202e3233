"""The diffusion prior's term of the objective: a denoising residual from SDEdit."""

import math
from functools import cached_property

import torch
from torch import Tensor

from physpatch.diffusion.prior import Prior
from physpatch.diffusion.sdedit import sdedit
from physpatch.imaging.artwork import resize_bicubic
from physpatch.patch.config import PriorConfig

MIN_RESIDUAL_NORM = 1e-3  # A smaller residual is rounding error, and is not scaled up.


class DenoisingResidual:
    """Estimates the unnatural part of a patch's perturbation, as delta denoising score does.

    The residual of an image is what SDEdit removes from it. The artwork's own residual is its fine
    texture, so it is subtracted. The prior is never differentiated.

    Args:
        reference: The `(1, 3, h, w)` artwork at the patch's resolution.
        seed: The seed of SDEdit's noise, which the patch and the artwork share.
    """

    def __init__(self, config: PriorConfig, prior: Prior, reference: Tensor, seed: int) -> None:
        self._strength = config.strength
        self._prior = prior
        self._reference = reference
        _, _, height, width = reference.shape
        factor = min(config.max_side_px / math.sqrt(height * width), 1)
        self._size = max(round(factor * height), 1), max(round(factor * width), 1)
        generator = torch.Generator().manual_seed(seed)
        self._noise = torch.randn(1, 3, *self._size, generator=generator).to(reference.device)

    def compute_gradient(self, patch: Tensor) -> Tensor:
        """Return a direction of at most unit norm, in which `patch` becomes less natural."""
        residual = self._compute_residual(patch) - self._reference_residual
        gradient = resize_bicubic(residual, (patch.shape[2], patch.shape[3]))
        normalized: Tensor = gradient / gradient.norm().clamp_min(MIN_RESIDUAL_NORM)
        return normalized

    @cached_property
    def _reference_residual(self) -> Tensor:
        return self._compute_residual(self._reference)

    def _compute_residual(self, image: Tensor) -> Tensor:
        image = resize_bicubic(image, self._size).clamp(0, 1)
        return image - sdedit(self._prior, image, [self._strength], self._noise)
