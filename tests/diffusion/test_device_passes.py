"""SDEdit on a second device agrees with the CPU, and makes no transfer."""

from functools import partial

import pytest
import torch

from physpatch.diffusion.prior import load_prior
from physpatch.diffusion.sdedit import compute_ddim_strengths, sample_noise, sdedit
from tests.support.device_passes import count_operators
from tests.support.simulated_device import DEVICE

IMAGES = torch.rand(8, 3, 15, 16, generator=torch.Generator().manual_seed(0))


def compute_sdedit_gradient(prior, images, noise):
    images = images.detach().requires_grad_()
    mask = torch.ones_like(images[:, :1]).tril()
    output = sdedit(prior, images, compute_ddim_strengths(50, 1), noise, mask)
    return output.detach(), torch.autograd.grad(output.square().sum(), images)[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_sdedit_matches_cpu_without_transfers(
    device_counts, tiny_prior, monkeypatch, dtype, tolerance
):
    monkeypatch.setattr(
        "physpatch.diffusion.prior.get_fast_dtype",
        lambda device: dtype if device == DEVICE else torch.float32,
    )
    results = []
    for device in torch.device("cpu"), DEVICE:
        prior = load_prior(str(tiny_prior), device)
        images = IMAGES.to(device)
        noise = sample_noise(images, [torch.Generator().manual_seed(seed) for seed in range(8)])
        results.append(compute_sdedit_gradient(prior, images, noise))
    for expected, actual in zip(*results, strict=True):
        assert (actual.device, actual.dtype) == (DEVICE, torch.float32)
        assert (actual.cpu() - expected).norm() < tolerance * expected.norm()

    small_batch_count, large_batch_count = (
        count_operators(
            device_counts, partial(compute_sdedit_gradient, prior, images[:size], noise[:size])
        )
        for size in (2, 8)
    )
    assert small_batch_count == large_batch_count
