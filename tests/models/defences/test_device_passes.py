"""Defences take batches, and make no transfer on a second device."""

from functools import partial

import pytest
import torch
from PIL import Image
from skimage import data
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.diffusion.prior import load_prior
from physpatch.imaging.conversion import to_tensor
from physpatch.models.defences.base import Defence
from physpatch.models.defences.jpeg import compress_jpeg, simulate_jpeg
from physpatch.models.defences.noise import compute_hash_noise
from physpatch.models.defences.registry import DEFENCES
from physpatch.models.defences.transforms import purify_images
from tests.support.device_passes import (
    assert_device_matches_cpu,
    assert_outputs_match_cpu,
    count_gradient_operators,
)
from tests.support.simulated_device import DEVICE
from tests.support.toy import TOY_OPTIONS

PHOTO = to_tensor(Image.fromarray(data.astronaut()))
IMAGES = torch.cat(PHOTO[..., 100:132, :256].split(32, 3))


class FunctionDefence(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


@pytest.mark.parametrize("defence", ["jpeg", "lgs", nn.AvgPool2d(3, 1, 1)], ids=str)
def test_deterministic_defence_matches_cpu_without_transfers(device_counts, defence):
    assert_device_matches_cpu(device_counts, TOY_OPTIONS | {"defence": defence}, IMAGES)


def test_purification_matches_cpu_without_transfers(device_counts, tiny_prior, monkeypatch):
    def create_function(device):
        return partial(purify_images, load_prior(str(tiny_prior), device))

    monkeypatch.setitem(DEFENCES, "sdedit", create_function)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    options = TOY_OPTIONS | {"defence": "sdedit"}
    (expected,) = physpatch.load_model(**options, device="cpu").predict(IMAGES[:2])
    images = IMAGES.to(DEVICE)
    model = physpatch.load_model(**options, device=DEVICE)
    torch.testing.assert_close(model.predict(images[:2])[0].cpu(), expected, atol=0.01, rtol=0)
    small_batch_count = count_gradient_operators(device_counts, model, images[:2])
    assert count_gradient_operators(device_counts, model, images) == small_batch_count


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x + 0.02 * torch.randn_like(x), id="noise"),
        pytest.param(lambda x: x.flip(3) if torch.rand(()) < 0.01 else x, id="rarely random"),
        pytest.param(lambda x: x / x.max(), id="batch statistic"),
        pytest.param(lambda x: x[0][None], id="single image"),
    ],
)
def test_defence_that_depends_on_its_batch_runs_for_each_image(device_counts, function):
    options = TOY_OPTIONS | {"defence": FunctionDefence(function)}
    assert not assert_outputs_match_cpu(options, IMAGES[:3]).members[0].defence.is_batched


def test_out_of_range_output_is_reported_after_forward(device_counts):
    images = IMAGES.to(DEVICE)
    model = physpatch.load_model(**TOY_OPTIONS, defence=nn.Identity(), device=DEVICE)
    model = model.prepare_gradients(images)
    model.forward(255 * images)
    with pytest.raises(UserError, match=r"far outside \[0, 1\]"):
        model.require_finite_passes()
    with pytest.raises(UserError, match="its output ranges from"):
        model.predict(255 * images)


def test_defence_halves_the_batch_when_out_of_memory():
    def invert_small_batch(images):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return 1 - images

    defence = Defence("invert", invert_small_batch, supports_batches=True)
    assert torch.equal(defence(IMAGES), 1 - IMAGES)


@pytest.mark.parametrize(("height", "width"), [(64, 64), (37, 51), (40, 26), (9, 8)])
def test_tensor_jpeg_equals_pillow(height, width):
    noise = torch.rand(1, 3, height, width, generator=torch.Generator().manual_seed(0))
    images = torch.cat([PHOTO[..., 150 : 150 + height, 150 : 150 + width], noise, noise.round()])
    assert torch.equal(simulate_jpeg(images), compress_jpeg(images))


def test_hash_noise_is_standard_normal_and_depends_on_each_pixel():
    images = torch.full((3, 3, 64, 64), 0.4)
    images[2, 1, 5, 7] += 1 / 255
    first, second, third = compute_hash_noise(images).flatten(1)
    assert torch.equal(first, second)
    assert [first.mean(), first.std()] == pytest.approx([0, 1], abs=0.03)
    assert (first.abs() < 1).float().mean() == pytest.approx(0.683, abs=0.015)
    correlations = torch.stack([first, third, first.roll(1)]).corrcoef()[0, 1:]
    assert correlations.abs().max() < 0.03
