import pytest
import torch
from skimage import data

from physpatch.imaging.artwork import resize_bicubic
from physpatch.losses.perceptual import PerceptualDistance
from physpatch.patch.config import ProjectionConfig
from physpatch.patch.projection import Preconditioner, project_patch

FULL_SIZE_ARTWORK = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None] / 255
ARTWORK = resize_bicubic(FULL_SIZE_ARTWORK, (48, 48)).clamp(0, 1)
NOISE = torch.randn(ARTWORK.shape, generator=torch.Generator().manual_seed(0))


def create_preconditioner(reference, blur_weight=0):
    return Preconditioner(ProjectionConfig(), reference, reference, blur_weight)


def test_projection_onto_euclidean_ball_scales_perturbation():
    center = torch.full_like(ARTWORK, 0.5)
    delta = 2 * NOISE / NOISE.norm()
    projected, distance = project_patch(
        center + delta, lambda patch: (patch - center).norm(), 0.5, create_preconditioner(center), 1
    )
    assert torch.allclose(projected, center + delta / 4, atol=1e-5)
    assert distance == pytest.approx(0.5)


@pytest.mark.parametrize("limit_factor", [0.7, 2])
def test_projection_reduces_perceptual_distance_only_above_limit(limit_factor):
    compute_distance = PerceptualDistance(ARTWORK)
    patch = (ARTWORK + 0.03 * NOISE).clamp(0, 1)
    initial_distance = float(compute_distance(patch))
    preconditioner = create_preconditioner(ARTWORK, blur_weight=1)
    projected, _ = project_patch(
        patch, compute_distance, limit_factor * initial_distance, preconditioner, 2
    )
    expected = min(limit_factor, 1) * initial_distance
    assert compute_distance(projected) == pytest.approx(expected, rel=0.1)


def test_preconditioner_amplifies_textured_region():
    reference = torch.full_like(ARTWORK, 0.5)
    reference[..., 24:] += 0.15 * NOISE[..., 24:]
    gains = create_preconditioner(reference)(torch.ones_like(reference))
    assert gains.mean() == pytest.approx(1)
    assert gains[..., 30:].min() > 2 * gains[..., :18].max()
