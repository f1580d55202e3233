import pytest
import torch
from skimage import data

from physpatch.diffusion.prior import load_prior
from physpatch.imaging.artwork import resize_bicubic
from physpatch.patch.config import PriorConfig
from physpatch.patch.prior import DenoisingResidual

FULL_SIZE_ARTWORK = torch.from_numpy(data.chelsea()).permute(2, 0, 1)[None] / 255
ARTWORK = resize_bicubic(FULL_SIZE_ARTWORK, (60, 90)).clamp(0, 1)


@pytest.fixture(scope="module")
def residual():
    prior = load_prior("google/ddpm-cifar10-32", torch.device("cpu"))
    return DenoisingResidual(PriorConfig(), prior, ARTWORK, seed=0)


def test_gradient_is_zero_at_unmodified_artwork(residual):
    assert not residual.compute_gradient(ARTWORK).any()


def test_gradient_points_along_chromatic_speckle(residual):
    speckle = torch.zeros_like(ARTWORK)
    speckle[0, :, 40:43, 20:23] = torch.tensor([-0.2, 0.0, 0.2])[:, None, None]
    gradient = residual.compute_gradient(ARTWORK + speckle)
    assert gradient.norm() == pytest.approx(1)
    assert torch.cosine_similarity(gradient.flatten(), speckle.flatten(), 0) > 0.8
