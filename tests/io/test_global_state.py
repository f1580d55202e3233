"""Importing or calling physpatch does not change the global state of the process."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import physpatch
from physpatch.io.global_state import MAX_IMAGE_PIXELS, PIXEL_LIMIT_OVERRIDE, isolate_global_state
from physpatch.io.images import read_image
from physpatch.models.defences.base import Defence
from tests.support.paths import REPOSITORY_ROOT

PROBE_SCRIPT = REPOSITORY_ROOT / "tests/support/global_state_probe.py"


def test_import_and_commands_change_no_global_state(tiny_prior, tmp_path):
    output = subprocess.check_output([sys.executable, PROBE_SCRIPT, tiny_prior], cwd=tmp_path)
    changes = json.loads(output)
    assert "optimize" in changes
    assert changes == {operation: [] for operation in changes}


def test_isolated_function_runs_outside_inference_mode():
    with torch.inference_mode():
        assert not isolate_global_state(torch.is_inference_mode_enabled)()
        assert torch.is_inference_mode_enabled()


def test_lazy_weight_loading_preserves_torch_rng(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path)
    initial_state = torch.get_rng_state()
    physpatch.load_model(tmp_path).predict(torch.zeros(1, 3, 160, 160))
    assert torch.equal(torch.get_rng_state(), initial_state)


def test_defence_is_deterministic_for_every_global_rng():
    def add_noise(images):
        return images + 0.1 * (random.random() + np.random.rand() + torch.rand(()))

    defence = Defence("noise", add_noise)
    image = torch.zeros(1, 3, 4, 4)
    first_output = defence(image)
    add_noise(image)  # This advances all three global generators.
    assert torch.equal(defence(image), first_output)
    assert not torch.equal(defence(image, seed=1), first_output)


@pytest.mark.parametrize(("limit", "expected_override"), [(10, MAX_IMAGE_PIXELS), (None, None)])
def test_pixel_limit_is_restored_by_outermost_context(
    tmp_path, monkeypatch, limit, expected_override
):
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    with PIXEL_LIMIT_OVERRIDE:
        assert read_image(tmp_path / "a.png").size == (8, 8)
        inner_limit = Image.MAX_IMAGE_PIXELS
    outer_limit = Image.MAX_IMAGE_PIXELS
    assert inner_limit == expected_override
    assert outer_limit == limit
