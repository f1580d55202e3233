"""`physpatch.EOT` on the caller's tensors."""

import pytest
import torch

import physpatch
from physpatch import UserError
from tests.support.eot import IDENTITY_RANGES
from tests.support.simulated_device import DEVICE

PATCH = torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(1))
IMAGES = torch.rand(4, 3, 40, 48, generator=torch.Generator().manual_seed(2))


def make_generator():
    return torch.Generator().manual_seed(0)


def test_identity_ranges_paste_each_patch_on_its_own_image():
    patches = torch.rand(4, 3, 16, 16)
    expected = IMAGES.clone()
    expected[:, :, 12:28, 16:32] = patches
    assert torch.allclose(physpatch.EOT(**IDENTITY_RANGES)(patches, IMAGES), expected, atol=2e-3)


def test_alpha_channel_blends_patch_with_image():
    patch = torch.cat([PATCH, torch.full((1, 16, 16), 0.25)])
    rendered = physpatch.EOT(**IDENTITY_RANGES)(patch, IMAGES)
    expected = 0.25 * PATCH + 0.75 * IMAGES[:, :, 12:28, 16:32]
    assert torch.allclose(rendered[:, :, 12:28, 16:32], expected, atol=2e-3)


def test_large_patch_is_downscaled_without_bleeding_from_transparent_pixels():
    patch = torch.zeros(4, 400, 400)
    patch[0] = 1  # Red lies only under alpha 0.
    patch[:, 105:295, 105:295] = torch.tensor([0.0, 0, 1, 1]).view(4, 1, 1)
    (rendered,) = physpatch.EOT(**IDENTITY_RANGES)(patch, torch.zeros(1, 3, 40, 40))
    assert rendered[0].max() < 2e-3
    assert float(rendered[2].sum()) == pytest.approx((16 * 190 / 400) ** 2, rel=0.02)


def test_gradient_of_each_image_reaches_only_its_own_patch():
    patches = PATCH.repeat(4, 1, 1, 1).requires_grad_()
    physpatch.EOT()(patches, IMAGES)[2].sum().backward()
    assert patches.grad.flatten(1).any(1).tolist() == [False, False, True, False]


def test_generator_determines_views_and_leaves_global_generator_unchanged():
    global_state = torch.get_rng_state()
    eot = physpatch.EOT()
    images = IMAGES[:1].expand(2, -1, -1, -1)
    first = eot(PATCH, images, generator=make_generator())
    assert torch.equal(first, eot(PATCH, images, generator=make_generator()))
    assert not torch.equal(first[0], first[1])
    assert torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_output_has_dtype_of_images(dtype):
    eot = physpatch.EOT(wrap="80mm")
    rendered = eot(PATCH.to(dtype), IMAGES.to(dtype), make_generator())
    assert rendered.dtype == dtype
    assert torch.allclose(rendered.float(), eot(PATCH, IMAGES, make_generator()), atol=0.02)


def test_autocast_does_not_change_result():
    eot = physpatch.EOT()
    with torch.autocast("cpu"):
        rendered = eot(PATCH, IMAGES, make_generator())
    assert torch.equal(rendered, eot(PATCH, IMAGES, make_generator()))


@pytest.mark.parametrize(
    ("patch", "images", "message"),
    [
        (PATCH * 255, IMAGES, "patch has values from"),
        (PATCH.permute(1, 2, 0), IMAGES, r"patch has shape \(16, 16, 3\)"),
        (PATCH.repeat(3, 1, 1, 1), IMAGES, "there are 4 images"),
        (PATCH.numpy(), IMAGES, "patch has type ndarray"),
        (PATCH, IMAGES.byte(), "images has dtype torch.uint8"),
        (PATCH, IMAGES[0], r"images has shape \(3, 40, 48\)"),
        (PATCH, IMAGES - 0.5, "images has values from"),
    ],
)
def test_invalid_tensor_raises_error_that_names_it(patch, images, message):
    with pytest.raises(UserError, match=message):
        physpatch.EOT()(patch, images)


def test_repr_shows_changed_ranges():
    assert repr(physpatch.EOT(zoom=(1, 1))) == "EOT(scale=(0.2, 0.3), zoom=(1.0, 1.0))"
    assert not physpatch.EOT().state_dict()


def test_simulated_device_agrees_with_cpu_in_constant_operator_count(device_counts):
    eot = physpatch.EOT()
    rendered = eot(PATCH.to(DEVICE), IMAGES.to(DEVICE), make_generator())
    assert rendered.device == DEVICE
    assert torch.allclose(rendered.cpu(), eot(PATCH, IMAGES, make_generator()), atol=1e-5)

    def count_operators(batch_size):
        patch, images = PATCH.to(DEVICE), IMAGES.repeat(batch_size, 1, 1, 1).to(DEVICE)
        eot(patch, images)
        device_counts.clear()
        eot(patch, images)
        return dict(device_counts)

    counts = count_operators(1)
    assert counts == count_operators(8)
    assert counts["upload"] == 1
