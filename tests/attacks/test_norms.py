"""Projections, quantisation and steepest-ascent directions, against independent references."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from physpatch.attacks.norms import (
    NORM_ORDERS,
    compute_norm,
    normalize_gradient,
    project_delta,
    quantize_delta,
)
from physpatch.config import NORMS

SEEDS = st.integers(0, 10_000)


def sample_images_and_deltas(seed, shape=(2, 3, 2, 2)):
    """Return float64 images, of which some pixels are exactly 0 or 1, and Gaussian deltas."""
    generator = torch.Generator().manual_seed(seed)
    images = (torch.rand(shape, generator=generator) * 1.4 - 0.2).clamp(0, 1)
    deltas = torch.randn(shape, generator=generator) / 2
    return images.double(), deltas.double()


def project_with_slsqp(norm, delta, image, epsilon):
    """Project a flat `delta` with SLSQP, whose variables are its positive and negative parts."""
    element_count = len(delta)
    max_magnitude = epsilon if norm == "linf" else 1

    def combine_parts(parts):
        return parts[:element_count] - parts[element_count:]

    constraints = {
        "linf": lambda parts: 1,
        "l2": lambda parts: epsilon**2 - (combine_parts(parts) ** 2).sum(),
        "l1": lambda parts: epsilon - parts.sum(),
    }
    solution = minimize(
        lambda parts: ((combine_parts(parts) - delta) ** 2).sum(),
        np.zeros(2 * element_count),
        method="SLSQP",
        bounds=[(0, min(bound, max_magnitude)) for bound in [*(1 - image), *image]],
        constraints={"type": "ineq", "fun": constraints[norm]},
        options={"ftol": 1e-13, "maxiter": 500},
    )
    return combine_parts(solution.x)


@pytest.mark.parametrize("norm", NORMS)
@given(SEEDS, st.floats(0.05, 3))
def test_project_delta_matches_slsqp(norm, seed, epsilon):
    images, deltas = sample_images_and_deltas(seed)
    projections = project_delta(norm, deltas, images, epsilon)
    for projection, delta, image in zip(projections, deltas, images, strict=True):
        expected = project_with_slsqp(
            norm, delta.flatten().numpy(), image.flatten().numpy(), epsilon
        )
        assert projection.flatten().numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("norm", NORMS)
@given(SEEDS, st.floats(0.004, 0.5))
def test_quantize_delta_satisfies_epsilon_with_error_below_one_level(norm, seed, epsilon):
    images, deltas = sample_images_and_deltas(seed, (2, 3, 8, 8))
    quantized_images = (images.float() * 255).round() / 255
    delta = project_delta(norm, deltas.float(), quantized_images, epsilon)
    levels = 255 * quantize_delta(norm, delta, epsilon)
    assert torch.allclose(levels, levels.round(), atol=1e-4)
    assert (levels - 255 * delta).abs().max() < 1
    assert levels.round().flatten(1).norm(NORM_ORDERS[norm], 1).max() <= 255 * epsilon * (1 + 1e-5)


def test_quantize_delta_preserves_exact_multiple_of_one_level():
    delta = torch.full((1, 3, 2, 2), 16 / 255)
    assert (255 * quantize_delta("linf", delta, 16 / 255)).round().unique().tolist() == [16]


@pytest.mark.parametrize(("norm", "dual_norm"), [("linf", "l1"), ("l2", "l2"), ("l1", "linf")])
def test_normalized_gradient_attains_dual_norm(norm, dual_norm):
    _, gradient = sample_images_and_deltas(0)
    direction = normalize_gradient(norm, gradient, torch.full_like(gradient, 0.5))
    inner_products = (direction * gradient).sum((1, 2, 3), keepdim=True)
    assert torch.allclose(inner_products, compute_norm(dual_norm, gradient))


def test_l1_direction_skips_saturated_pixels():
    gradient = torch.tensor([9.0, -5, 2]).view(1, 3, 1, 1)
    image = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1)
    assert normalize_gradient("l1", gradient, image).flatten().tolist() == [0, 0, 1]
