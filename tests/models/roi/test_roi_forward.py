"""ROI forward passes, on networks and images for which they must equal the full forward pass."""

import pytest
import torch
from timm.models import VisionTransformer
from torch import nn
from transformers import ViTConfig, ViTForImageClassification

from physpatch.models.roi import base
from physpatch.models.roi.base import RoiWindow
from physpatch.models.roi.registry import find_roi_candidates
from physpatch.optim import compute_gradient
from tests.support.classifiers import load_single_model

WINDOWS = (
    RoiWindow(frame_id=0, top=16, left=32, height=32, width=32),
    RoiWindow(frame_id=1, top=32, left=0, height=32, width=32),
)


def build_convnet():
    """Return a network in which a change at a window's centre affects only that window."""
    stem = nn.Conv2d(3, 8, 8, 8), nn.Tanh(), nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(8 * 8 * 8, 3))


def build_timm_vit():
    """Return a one-block ViT, whose keys and values outside a window are independent of it."""
    return VisionTransformer(64, 8, num_classes=3, embed_dim=16, depth=1, num_heads=2)


def build_transformers_vit():
    config = ViTConfig(
        image_size=64,
        patch_size=8,
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=2,
        num_hidden_layers=1,
        num_labels=3,
    )
    return ViTForImageClassification(config)


@pytest.fixture(autouse=True)
def seeded_float32(monkeypatch):
    monkeypatch.setattr("physpatch.models.network.get_fast_dtype", lambda _: torch.float32)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("build_network", "strategy"),
    [
        (build_convnet, "convolution"),
        (build_timm_vit, "tokens"),
        (build_transformers_vit, "tokens"),
    ],
)
def test_roi_logits_and_gradients_match_full_forward_pass(build_network, strategy):
    model = load_single_model(build_network(), input_size=64)
    clean_images = torch.rand(2, 3, 64, 64)
    patch = torch.rand(3, 16, 16)
    roi = find_roi_candidates(model)[strategy][0]
    activations = list(map(roi.cache_activations, WINDOWS, clean_images.split(1)))

    def compute_full_logits(patch):
        images = clean_images.clone()
        for index, window in enumerate(WINDOWS):
            top, left = window.top + 8, window.left + 8
            images[index, :, top : top + 16, left : left + 16] = patch
        return model.forward(images)

    def compute_roi_logits(patch):
        with roi.restrict_to_windows(activations):
            return compute_full_logits(patch)

    assert roi.compute_fraction > 0.9
    expected_logits = compute_full_logits(patch)
    torch.testing.assert_close(compute_roi_logits(patch), expected_logits, rtol=0, atol=1e-4)
    roi_gradient = compute_gradient(lambda x: compute_roi_logits(x)[:, 0].sum(), patch)
    full_gradient = compute_gradient(lambda x: compute_full_logits(x)[:, 0].sum(), patch)
    assert (roi_gradient - full_gradient).norm() < 1e-3 * full_gradient.norm()


@pytest.mark.parametrize(
    ("limit", "value", "expected_misses"),
    [
        ("MAX_CACHE_BYTES", 1e9, [0, 1, 2]),
        ("MAX_CACHE_BYTES", 1, [0, 1, 0, 2, 0, 1]),
        ("MAX_CACHE_ENTRIES", 2, [0, 1, 2, 1]),
    ],
)
def test_activation_cache_evicts_least_recently_used(monkeypatch, limit, value, expected_misses):
    monkeypatch.setattr(base, limit, value)
    roi = find_roi_candidates(load_single_model(build_convnet(), input_size=64))["convolution"][0]
    clean_image = torch.rand(1, 3, 64, 64)
    misses = []
    for frame_id in 0, 1, 0, 2, 0, 1:
        window = RoiWindow(frame_id, top=0, left=0, height=32, width=32)
        if roi.get_cached_activations(window) is None:
            misses.append(frame_id)
            roi.cache_activations(window, clean_image)
    assert misses == expected_misses
