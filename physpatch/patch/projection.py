"""A perceptual preconditioner, and the projection onto a distortion limit in its metric."""

import torch
from torch import Tensor

from physpatch.losses.perceptual import Distance, compute_local_mean, compute_local_variance
from physpatch.patch.config import ProjectionConfig

MIN_SLOPE = 1e-12  # prevents division by zero at the artwork, where the distance has no gradient


class Preconditioner:
    """A positive semi-definite linear map that favours changes which cost little similarity.

    It amplifies a gradient in textured regions, where SSIM is least sensitive, and at low
    frequencies, which survive more views.

    Args:
        reference: The `(1, 3, h, w)` artwork.
        patch: The current patch, whose own texture also masks a change.
        blur_weight: The weight of the low-pass component, relative to the identity.
    """

    def __init__(
        self, config: ProjectionConfig, reference: Tensor, patch: Tensor, blur_weight: float
    ) -> None:
        self._blur_px = config.blur_px
        self._blur_weight = blur_weight
        variance = compute_local_variance(reference) + compute_local_variance(patch)
        gains = (variance + config.variance_offset) ** config.variance_exponent
        self._root_gains = (gains / gains.mean()).sqrt()

    def __call__(self, gradient: Tensor) -> Tensor:
        scaled = self._root_gains * gradient
        blurred = compute_local_mean(compute_local_mean(scaled, self._blur_px), self._blur_px)
        return self._root_gains * (scaled + self._blur_weight * blurred)


def project_patch(
    patch: Tensor,
    compute_distance: Distance,
    max_distance: float,
    preconditioner: Preconditioner,
    iteration_count: int,
) -> tuple[Tensor, Tensor]:
    """Return a nearby patch in [0, 1] within about `max_distance`, and its predicted distance.

    Each iteration is a Newton step for `distance = max_distance`, along the preconditioned
    gradient. A patch that is within the limit is unchanged. Nothing here reads the device.
    """
    for _ in range(iteration_count):
        with torch.enable_grad():
            inputs = patch.detach().requires_grad_()
            distance = compute_distance(inputs)
            (gradient,) = torch.autograd.grad(distance, inputs)
        direction = preconditioner(gradient)
        excess = (distance.detach() - max_distance).clamp_min(0)
        slope = (direction * gradient).sum().clamp_min(MIN_SLOPE)
        patch = (patch - excess / slope * direction).clamp(0, 1)
    return patch, distance.detach() - excess
