"""The ADM converter, compared with guided-diffusion's outputs for seeded weights."""

import json
import zlib
from pathlib import Path

import numpy as np
import pooch
import pytest
import torch

from physpatch import UserError
from physpatch.diffusion import adm
from physpatch.diffusion.prior import load_prior
from physpatch.diffusion.sdedit import compute_ddim_strengths, sdedit
from tests.support.paths import REPOSITORY_ROOT

CPU = torch.device("cpu")
REFERENCE_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data/adm"
SMALL_HEAD_DIM = 16

requires_reference = pytest.mark.skipif(
    not REFERENCE_DIRECTORY.is_dir(), reason="requires guided-diffusion's reference outputs"
)


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")


def read_parameter_shapes(model_size):
    return json.loads((REFERENCE_DIRECTORY / "shapes.json").read_text())[model_size]


def generate_parameter(key, shape):
    """Return the values, seeded by `key`, with which the reference outputs were computed."""
    values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if len(shape) > 1:
        values = values / np.prod(shape[1:]) ** 0.5
    else:
        mean = 1 if key.endswith("weight") else 0
        values = values / 10 + mean
    return torch.tensor(values).float()


@pytest.fixture(scope="module")
def small_checkpoint():
    shapes = read_parameter_shapes("small")
    return {key: generate_parameter(key, shape) for key, shape in shapes.items()}


@pytest.fixture(scope="module")
def reference():
    arrays = np.load(REFERENCE_DIRECTORY / "expected.npz")
    return {name: torch.tensor(array) for name, array in arrays.items()}


@requires_reference
def test_converted_unet_matches_reference_output(small_checkpoint, reference):
    unet = adm.convert_checkpoint(small_checkpoint, SMALL_HEAD_DIM)
    with torch.no_grad():
        output = unet(reference["x"], reference["t"]).sample
    assert (output - reference["output"]).abs().max() < 1e-4


@requires_reference
def test_full_size_checkpoint_converts_with_expected_parameter_count():
    shapes = read_parameter_shapes("full")
    checkpoint = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    unet = adm.convert_checkpoint(checkpoint, adm.ATTENTION_HEAD_DIM)
    assert unet.num_parameters() == 552_814_086


@requires_reference
def test_checkpoint_file_is_converted_once_and_matches_reference_sdedit(
    small_checkpoint, reference, tmp_path, monkeypatch
):
    monkeypatch.setattr(adm, "ATTENTION_HEAD_DIM", SMALL_HEAD_DIM)
    monkeypatch.setattr("physpatch.diffusion.prior.get_fast_dtype", lambda device: torch.float32)
    file = str(tmp_path / "small.pt")
    torch.save(small_checkpoint, file)
    load_prior(file, CPU)
    monkeypatch.setattr(
        adm, "convert_checkpoint", lambda *_: pytest.fail("The cached pipeline was not used.")
    )
    prior = load_prior(file, CPU)
    image = (reference["sdedit_image"] + 1) / 2
    output = sdedit(prior, image, compute_ddim_strengths(50, 3), reference["sdedit_noise"])
    assert (2 * output - 1 - reference["sdedit_output"]).abs().max() < 1e-4


def test_download_with_wrong_hash_is_rejected(monkeypatch):
    def write_corrupt_file(url, file, *_):
        Path(file).write_bytes(b"corrupt")

    monkeypatch.setattr(pooch.core, "choose_downloader", lambda *_, **__: write_corrupt_file)
    with pytest.raises(UserError, match="SHA256"):
        adm.get_converted_pipeline("adm")


def test_pickled_code_in_checkpoint_is_not_executed(tmp_path):
    marker_file = tmp_path / "executed"

    class PickledCall:
        def __reduce__(self):
            return Path.touch, (marker_file,)

    torch.save({"out.0.weight": PickledCall()}, tmp_path / "unsafe.pt")
    with pytest.raises(UserError, match="Cannot convert"):
        adm.get_converted_pipeline(str(tmp_path / "unsafe.pt"))
    assert not marker_file.exists()
