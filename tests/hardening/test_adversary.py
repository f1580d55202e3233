"""`PatchAdversary` in a training loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.hardening.patch_bank import sample_image_patches
from physpatch.imaging.conversion import to_batch
from tests.support.color_datasets import create_network, make_class_image
from tests.support.simulated_device import DEVICE

LABELS = torch.arange(3).repeat(4)
IMAGES = to_batch(make_class_image(int(label), seed, 12) for seed, label in enumerate(LABELS))


def test_patches_accumulate_into_attack_on_each_label():
    network = create_network()
    assert (network(IMAGES).argmax(1) == LABELS).all()
    adversary = physpatch.PatchAdversary(network, (0.4, 0.5), reset_probability=0, seed=0)
    losses = [F.cross_entropy(network(adversary(IMAGES, LABELS)), LABELS) for _ in range(12)]
    assert losses[-1] > 2 * losses[0]
    assert (network(adversary(IMAGES, LABELS)).argmax(1) != LABELS).all()


def test_model_state_mode_and_gradients_are_unchanged():
    network = create_network().train()
    F.cross_entropy(network(IMAGES), LABELS).backward()
    state = copy.deepcopy(network.state_dict())
    gradients = [parameter.grad.clone() for parameter in network.parameters()]

    patched = physpatch.PatchAdversary(network)(IMAGES, LABELS)

    assert (patched.shape, patched.requires_grad) == (IMAGES.shape, False)
    assert all(layer.training for layer in network.modules())
    torch.testing.assert_close(network.state_dict(), state, atol=0, rtol=0)
    assert all(map(torch.equal, (weight.grad for weight in network.parameters()), gradients))


def test_state_dict_reproduces_next_call():
    adversary = physpatch.PatchAdversary(create_network())
    adversary(IMAGES, LABELS)
    restored = physpatch.PatchAdversary(create_network())
    restored.load_state_dict(adversary.state_dict())
    assert torch.equal(adversary(IMAGES, LABELS), restored(IMAGES, LABELS))


def test_training_under_autocast_still_reaches_every_parameter():
    network = create_network().train()
    adversary = physpatch.PatchAdversary(network)
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(network(adversary(IMAGES, LABELS)), LABELS)
    loss.backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_custom_loss_keeps_training_mode_but_not_batch_statistics():
    network = create_network().train()
    modes = []

    def compute_loss(model, images, targets):
        modes.append((model.training, model[1].training))
        return targets["sign"] * images[:, 0].mean()

    adversary = physpatch.PatchAdversary(network, loss=compute_loss, steps=9, seed=0)
    brightened, darkened = (adversary(IMAGES, {"sign": sign})[:, 0].mean() for sign in (1, -1))
    assert brightened > darkened + 0.03
    assert set(modes) == {(True, False)}


def test_patches_can_start_from_images():
    adversary = physpatch.PatchAdversary(create_network(), steps=0, reset_to_images=True)
    colors = IMAGES.mean((2, 3), keepdim=True)
    adversary(colors.expand_as(IMAGES), LABELS)
    patch_colors = adversary.state_dict()["patches"][:, :, 0, 0]
    assert torch.cdist(patch_colors, colors.flatten(1)).amin(1).max() < 1e-3


def test_image_patches_are_central_crops_of_varied_sizes():
    """Two channels hold each pixel's coordinates, so a patch's values give its crop's box."""
    height, width = 200, 300
    rows, columns = torch.meshgrid(
        torch.linspace(0, 1, height), torch.linspace(0, 1, width), indexing="ij"
    )
    images = torch.stack([rows, columns, rows])[None]
    patches = sample_image_patches(images, 300, 32, torch.Generator().manual_seed(0))[:, :2]
    sides = patches.amax((2, 3)) - patches.amin((2, 3))
    assert sides.amin(0).tolist() == pytest.approx([0.15, 0.15], abs=0.02)
    assert sides.amax(0).tolist() == pytest.approx([0.8, 0.8], abs=0.07)
    assert (patches.mean((2, 3)) - 0.5).abs().max() == pytest.approx(0.2, abs=0.01)


def test_result_is_on_device_of_images(device_counts):
    expected, actual = (
        physpatch.PatchAdversary(create_network().to(device), seed=0)(IMAGES.to(device), LABELS)
        for device in ("cpu", DEVICE)
    )
    assert actual.device == DEVICE
    assert (actual.cpu() - expected).abs().mean() < 1e-3


class DetachedNetwork(nn.Module):
    def forward(self, images):
        return images.detach().mean((2, 3))


@pytest.mark.parametrize(
    ("model", "options", "labels", "message"),
    [
        (DetachedNetwork(), {}, LABELS, "would not show robustness"),
        (create_network(), {}, LABELS + 1, "has 3 classes"),
        (create_network(), {"loss": lambda *_: torch.ones(())}, LABELS, "has no gradient"),
        (create_network(), {"step_size": 0}, LABELS, "step_size=0 is invalid"),
        ("resnet18", {}, LABELS, "Pass the nn.Module"),
    ],
)
def test_invalid_input_is_rejected(model, options, labels, message):
    with pytest.raises(UserError, match=message):
        physpatch.PatchAdversary(model, **options)(IMAGES, labels)
