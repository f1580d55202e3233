"""Distortion metrics, against closed-form values."""

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from physpatch.runs.attacks.distortion import (
    compute_wasserstein_distance,
    load_lpips_network,
    measure_distortion,
)


def test_norms_and_psnr_of_constant_offset():
    image = Image.new("RGB", (10, 10), (61, 61, 61))
    clean_image = Image.new("RGB", (10, 10), (10, 10, 10))
    metrics = measure_distortion(image, clean_image)
    expected = {"linf": 0.2, "l2": 0.2 * 300**0.5, "l1": 60, "psnr": 20 * np.log10(5)}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_wasserstein_distance_of_translated_pixel_equals_displacement():
    first = Image.new("RGB", (10, 10))
    second = Image.new("RGB", (10, 10))
    first.putpixel((1, 1), (255, 255, 255))
    second.putpixel((4, 5), (255, 255, 255))
    assert compute_wasserstein_distance(first, second) == pytest.approx(0.5, abs=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_inputs_are_scaled_to_symmetric_range(monkeypatch):
    # An untrained AlexNet avoids downloading the pretrained weights.
    create_alexnet = torchvision.models.alexnet
    monkeypatch.setattr(torchvision.models, "alexnet", lambda **_: create_alexnet())
    white = Image.new("RGB", (64, 64), "white")
    black = Image.new("RGB", (64, 64), "black")
    ones = torch.ones(1, 3, 64, 64)
    try:
        expected = load_lpips_network()(ones, -ones).item()
        assert measure_distortion(white, black, ["lpips"])["lpips"] == expected > 0
    finally:
        load_lpips_network.cache_clear()
