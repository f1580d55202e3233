"""`RandomSticker` as a torchvision transform."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import physpatch
from physpatch import UserError


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_transform_preserves_dtype_and_follows_global_seed(toy_run, dtype):
    transform = v2.Compose([physpatch.RandomSticker(toy_run, p=1)])
    black_image = torch.zeros(3, 60, 80, dtype=dtype)
    outputs = []
    for _ in range(2):
        torch.manual_seed(0)
        outputs.append(transform(black_image))
    assert (outputs[0].dtype, outputs[0].shape) == (dtype, black_image.shape)
    assert torch.equal(*outputs)
    assert 0.05 < outputs[0].any(0).float().mean() < 0.5


def test_zero_probability_returns_input(toy_run):
    image = torch.zeros(3, 60, 80)
    assert physpatch.RandomSticker(toy_run, p=0)(image) is image


def test_normalized_tensor_is_rejected(toy_run):
    with pytest.raises(UserError, match=r"(?s)from -2 to -2.*before Normalize"):
        physpatch.RandomSticker(toy_run, p=1)(torch.full((3, 60, 80), -2.0))


def test_probability_out_of_range_is_rejected():
    with pytest.raises(UserError, match=r"artwork=1\.5 is out of range"):
        physpatch.RandomSticker([], artwork=1.5)


@pytest.fixture(scope="module")
def transform(toy_run):
    return physpatch.RandomSticker(toy_run, p=1)


def test_sixteen_bit_grey_keeps_its_mode_and_levels(transform):
    patched = transform(Image.fromarray(np.full((60, 80), 1000, np.uint16)))
    pixels = np.asarray(patched)
    assert (patched.mode, np.median(pixels)) == ("I;16", 1000)
    assert 0.2 * 65535 < pixels.max() < 0.9 * 65535  # The sticker is mid-grey.


def test_fourth_channel_and_tv_tensor_type_are_preserved(transform):
    image = tv_tensors.Image(torch.zeros(4, 60, 80))
    image[3] = 7
    patched = transform(image)
    assert isinstance(patched, tv_tensors.Image)
    assert patched[:3].any()
    assert torch.equal(patched[3], image[3])
    assert not image[:3].any()


@pytest.mark.parametrize("shape", [(60, 80), (60, 80, 3), (60, 80, 4), (2, 60, 80, 1)])
def test_array_keeps_its_shape_and_dtype(transform, shape):
    patched = transform(np.zeros(shape, np.uint8))
    assert (patched.shape, patched.dtype) == (shape, np.uint8)
    assert 0.02 < (patched > 0).mean() < 0.5


def test_dict_sample_changes_only_its_image(transform):
    sample = {"mask": tv_tensors.Mask(torch.zeros(60, 80)), "image": torch.zeros(3, 60, 80)}
    patched = transform(sample)
    assert patched["mask"] is sample["mask"]
    assert patched["image"].any()


def test_each_image_of_batch_gets_its_own_view(transform):
    (first, second), labels = transform((torch.zeros(2, 3, 60, 80), [4, 5]))
    assert first.any()
    assert not torch.equal(first, second)
    assert labels == [4, 5]
