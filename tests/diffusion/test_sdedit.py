"""SDEdit, compared with diffusers' DDIM scheduler, and with a mask and the default prior."""

import pytest
import torch
from diffusers import DDIMScheduler
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from physpatch.diffusion.prior import load_prior, make_prior
from physpatch.diffusion.sdedit import compute_ddim_strengths, sdedit
from physpatch.imaging.artwork import resize_bicubic
from tests.support.networks import make_tiny_unet

CPU = torch.device("cpu")


def sample_image_and_noise(size=(16, 16)):
    generator = torch.Generator().manual_seed(1)
    image = torch.rand(1, 3, *size, generator=generator)
    return image, torch.randn(1, 3, *size, generator=generator)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_output_and_gradient_match_diffusers_ddim_scheduler(monkeypatch, prediction_type):
    monkeypatch.setattr("physpatch.diffusion.prior.get_fast_dtype", lambda device: torch.float32)
    image, noise = sample_image_and_noise()
    image.requires_grad_()
    unet = make_tiny_unet()
    scheduler = DDIMScheduler(prediction_type=prediction_type)
    scheduler.set_timesteps(50)
    x_t = scheduler.add_noise(2 * image - 1, noise, torch.tensor(60))
    for timestep in (60, 40, 20, 0):
        model_output = unet(x_t, timestep).sample
        x_t = scheduler.step(model_output, timestep, x_t, use_clipped_model_output=True).prev_sample
    expected = (x_t + 1) / 2

    prior = make_prior(make_tiny_unet(), scheduler)
    actual = sdedit(prior, image, compute_ddim_strengths(50, 3), noise)
    assert torch.allclose(actual, expected, atol=1e-4)
    (actual_gradient,) = torch.autograd.grad(actual.square().sum(), image)
    (expected_gradient,) = torch.autograd.grad(expected.square().sum(), image)
    assert torch.allclose(actual_gradient, expected_gradient, atol=1e-3)


def test_pixels_outside_mask_are_unchanged_at_unaligned_size(tiny_prior):
    image, noise = sample_image_and_noise((13, 21))
    mask = torch.zeros(1, 1, 13, 21)
    mask[..., :5] = 1
    prior = load_prior(str(tiny_prior), CPU)
    output = sdedit(prior, image, compute_ddim_strengths(10, 2), noise, mask)
    assert torch.equal(output[..., 5:], image[..., 5:])
    assert not torch.allclose(output[..., :5], image[..., :5], atol=0.01)


def test_default_prior_denoises_a_natural_image():
    image = torch.from_numpy(data.chelsea()).permute(2, 0, 1)[None] / 255
    image = resize_bicubic(image, (60, 90)).clamp(0, 1)
    _, noise = sample_image_and_noise((60, 90))
    denoised = sdedit(load_prior("google/ddpm-cifar10-32", CPU), image, [0.06], noise)
    # Without denoising, the PSNR at this strength is 20 dB.
    assert peak_signal_noise_ratio(image.numpy(), denoised.numpy()) > 27
