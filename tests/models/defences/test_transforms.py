"""The built-in defences, compared with independently computed values."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import physpatch
from physpatch.imaging.conversion import to_tensor
from physpatch.models.defences.transforms import apply_local_gradient_smoothing
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_OPTIONS


def test_jpeg_defence_matches_pillow_at_quality_75():
    photo = make_noisy_image((130, 90, 60), (32, 32))
    buffer = io.BytesIO()
    photo.save(buffer, "JPEG", quality=75)
    expected = 200 * np.asarray(Image.open(buffer)).mean((0, 1)) / 255
    (logits,) = physpatch.load_model(**TOY_OPTIONS, defence="jpeg").predict(to_tensor(photo))
    assert logits[0].tolist() == pytest.approx(expected, abs=1e-3)


def test_lgs_suppresses_high_frequency_patch_and_preserves_isolated_edge():
    image = torch.full((1, 3, 65, 65), 0.5)
    image[..., 50:] = 0.6
    image[..., 10:25, 10:25] = torch.arange(15) % 2
    defended = apply_local_gradient_smoothing(image)
    assert defended[..., 11:23, 11:23].max() == 0
    assert torch.equal(defended[..., 40:], image[..., 40:])


def test_lgs_suppresses_stripes_with_constant_channel_mean():
    image = torch.full((1, 3, 65, 65), 0.5)
    image[:, 0, 10:25, 10:25] = torch.arange(15) % 2
    image[:, 1] = 1 - image[:, 0]
    defended = apply_local_gradient_smoothing(image)
    assert defended[..., 11:23, 11:23].max() == 0
    assert torch.equal(defended[..., 40:], image[..., 40:])


def test_lgs_scales_pixels_by_joint_gradient_magnitude():
    """The stripes' magnitudes are 1 and hypot(0.12, 0.16) = 0.2, so the gain is 1 - 2.3 * 0.2."""
    image = torch.full((1, 3, 35, 75), 0.5)
    stripes = torch.arange(35) % 2
    image[:, 2, :, :35] = stripes
    image[:, 0, :, 40:] += 0.12 * stripes
    image[:, 1, :, 40:] -= 0.16 * stripes
    defended = apply_local_gradient_smoothing(image)
    assert torch.allclose(defended[..., 42:72], 0.54 * image[..., 42:72], atol=1e-4)
