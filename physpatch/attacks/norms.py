"""Gradient normalisation, projection and quantisation under the linf, l2 and l1 norms.

Images, gradients and perturbations (`delta`) are `(B, 3, H, W)`, on a pixel scale of 0 to 1.
Every norm is computed for each image separately.
"""

from collections.abc import Callable, Mapping
from functools import reduce

import torch
from torch import Tensor

from physpatch.config import Norm

NORM_ORDERS: dict[Norm, float] = {"linf": torch.inf, "l2": 2, "l1": 1}
# An l1 step changes `L1_TOP_K_FACTOR * sqrt(3 * H * W)` elements.
L1_TOP_K_FACTOR = 0.18
MIN_GRADIENT_NORM = 1e-30
PROJECTION_BISECTION_STEPS = 24
QUANTIZATION_BISECTION_STEPS = 10
# These tolerances prevent float32 error from rounding an exact 16/255 down to 15/255.
LEVEL_TOLERANCE = 1e-3
RELATIVE_EPSILON_TOLERANCE = 1e-6


def compute_norm(norm: Norm, delta: Tensor) -> Tensor:
    """Return the norm of each image's `delta`, as `(B, 1, 1, 1)`."""
    norms: Tensor = torch.linalg.vector_norm(delta, NORM_ORDERS[norm], (1, 2, 3), keepdim=True)
    return norms


def scale_to_unit_norm(norm: Norm, gradient: Tensor) -> Tensor:
    """Divide each image's gradient by its norm. A zero gradient remains zero."""
    return gradient / compute_norm(norm, gradient).clamp_min(MIN_GRADIENT_NORM)


def normalize_gradient(norm: Norm, gradient: Tensor, images: Tensor) -> Tensor:
    """Return the steepest-ascent direction for `gradient`, with unit norm.

    The exact l1 direction changes a single element. As in Multi Steepest Descent, the step is
    instead divided among the top-k elements of `images` that can move without leaving [0, 1].
    """
    if norm == "linf":
        return gradient.sign()
    if norm == "l1":
        gradient = _select_top_k_signs(gradient, images)
    return scale_to_unit_norm(norm, gradient)


def _select_top_k_signs(gradient: Tensor, images: Tensor) -> Tensor:
    """Return the signs of the largest feasible elements of `gradient`, and 0 elsewhere."""
    is_feasible = torch.where(gradient > 0, images < 1, images > 0)
    feasible_gradient = gradient.where(is_feasible, 0)
    magnitudes = feasible_gradient.flatten(1).abs()
    k = max(round(L1_TOP_K_FACTOR * magnitudes.shape[1] ** 0.5), 1)
    top_k_mask = torch.zeros_like(magnitudes).scatter(1, magnitudes.topk(k).indices, 1)
    return top_k_mask.view(gradient.shape) * feasible_gradient.sign()


def project_delta(norm: Norm, delta: Tensor, images: Tensor, epsilon: float) -> Tensor:
    """Project `delta` onto the intersection of the epsilon ball and `0 <= images + delta <= 1`.

    This is the exact Euclidean projection. Projecting onto the ball and then clipping would
    leave part of an l2 or l1 budget unused.
    """
    min_delta, max_delta = -images, 1 - images

    def clip_delta(values: Tensor) -> Tensor:
        return values.clamp(min_delta, max_delta)

    if norm == "linf":
        return clip_delta(delta.clamp(-epsilon, epsilon))
    if norm == "l2":
        return _bisect_within_ball(norm, epsilon, lambda scale: clip_delta(scale * delta))

    magnitudes = delta.abs()
    signs = delta.sign()
    max_magnitude = compute_norm("linf", delta)

    def apply_soft_threshold(fraction: Tensor | float) -> Tensor:
        threshold = (1 - fraction) * max_magnitude
        return clip_delta(signs * (magnitudes - threshold).clamp_min(0))

    return _bisect_within_ball(norm, epsilon, apply_soft_threshold)


def quantize_delta(norm: Norm, delta: Tensor, epsilon: float) -> Tensor:
    """Round `delta` to multiples of 1/255 without leaving the epsilon ball.

    Rounding is to the nearest level, with a bias towards zero only as large as the ball requires.
    """
    magnitudes = 255 * delta.abs() + LEVEL_TOLERANCE
    epsilon_in_levels = 255 * epsilon * (1 + RELATIVE_EPSILON_TOLERANCE)

    def round_magnitudes(fraction: Tensor | float) -> Tensor:
        # A `fraction` of 0 rounds down, and 1 rounds to the nearest level.
        return (magnitudes + fraction / 2).floor()

    levels = _bisect_within_ball(
        norm, epsilon_in_levels, round_magnitudes, QUANTIZATION_BISECTION_STEPS
    )
    return delta.sign() * levels / 255


def project_images(
    images: Tensor,
    clean_images: Tensor,
    norm_indices: Tensor | int | None,
    budgets: Mapping[Norm, float],
) -> Tensor:
    """Project each norm's part of the perturbation onto its ball, and clip to [0, 1].

    This is the projection of the MPA paper's Algorithm 1. With one norm it is PGD's projection.

    Args:
        norm_indices: Indices into `budgets` that broadcast to the shape of `images`, or None if
            there is one norm.
    """
    projected = [
        project_delta(norm, delta, clean_images, budgets[norm])
        for norm, delta in split_delta(images - clean_images, norm_indices, budgets).items()
    ]
    return clean_images + reduce(torch.add, projected)


def quantize_images(
    images: Tensor, clean_images: Tensor, norm_indices: Tensor | None, budgets: Mapping[Norm, float]
) -> Tensor:
    """Return `images` with a perturbation of whole 8-bit levels, still within every budget."""
    quantized = [
        quantize_delta(norm, delta, budgets[norm])
        for norm, delta in split_delta(images - clean_images, norm_indices, budgets).items()
    ]
    return (clean_images + reduce(torch.add, quantized)).clamp(0, 1)


def split_delta(
    delta: Tensor, norm_indices: Tensor | int | None, budgets: Mapping[Norm, float]
) -> dict[Norm, Tensor]:
    """Return, for each norm of `budgets`, `delta` with zeros at the other norms' elements."""
    if norm_indices is None:
        return dict.fromkeys(budgets, delta)
    return {norm: delta * (norm_indices == index) for index, norm in enumerate(budgets)}


def sample_delta(
    norm: Norm, epsilon: float, shape: torch.Size, generator: torch.Generator
) -> Tensor:
    """Return a CPU tensor in which each image is uniformly distributed in the epsilon ball."""
    delta = torch.empty(shape)
    if norm == "linf":
        return delta.uniform_(-epsilon, epsilon, generator=generator)
    # A Gaussian direction is uniform on the l2 sphere, and a Laplacian one on the l1 sphere.
    delta.normal_(generator=generator)
    if norm == "l1":
        delta = delta.sign() * torch.empty(shape).exponential_(generator=generator)
    radii = torch.rand(len(delta), 1, 1, 1, generator=generator) ** (1 / shape[1:].numel())
    return epsilon * radii * scale_to_unit_norm(norm, delta)


def _bisect_within_ball(
    norm: Norm,
    epsilon: float,
    make_delta: Callable[[Tensor | float], Tensor],
    step_count: int = PROJECTION_BISECTION_STEPS,
) -> Tensor:
    """Return `make_delta(fraction)` for each image's largest `fraction` that satisfies `epsilon`.

    The norm of `make_delta(fraction)` must not decrease as `fraction` goes from 0 to 1.
    """
    full_delta = make_delta(1)
    is_within_ball = compute_norm(norm, full_delta) <= epsilon
    # On an accelerator this shortcut would synchronise with the host in every step.
    if full_delta.is_cpu and is_within_ball.all():
        return full_delta
    fraction = is_within_ball.to(full_delta)
    for step in range(1, step_count + 1):
        candidate = (fraction + 0.5**step).clamp_max(1)
        is_within_ball = compute_norm(norm, make_delta(candidate)) <= epsilon
        fraction = torch.where(is_within_ball, candidate, fraction)
    return make_delta(fraction)
