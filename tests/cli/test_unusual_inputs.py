"""Unusual file names, private metadata and broken models, across the commands that read them."""

import json
import os
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import physpatch
from tests.support.images import make_noisy_image
from tests.support.paths import REPOSITORY_ROOT
from tests.support.photos import write_video
from tests.support.toy import TOY_MODEL, TOY_OPTIONS

MODEL_ARGUMENTS = "--model", TOY_MODEL, "--input-size", 32
RED = 140, 126, 122
PHONE_PHOTO_COUNT = 6
BROKEN_MODEL_TEMPLATE = """
import torch

def raise_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")

class Network(torch.nn.Module):
    def forward(self, images):
        return {expression}
"""


@pytest.fixture(scope="module")
def phone_directory(tmp_path_factory):
    """Six photos with private metadata, among the auxiliary files of iOS, macOS and Windows."""
    directory = tmp_path_factory.mktemp("export") / "alice's phone"
    directory.mkdir()
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSProcessingMethod] = b"SECRET-LOCATION"
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.BodySerialNumber] = "SECRET-SERIAL"
    names = "IMG_1.HEIC", "IMG_2.JPG", "IMG_2.webp", "写真 [red]<b>.jpeg", "\x1b[31mx.jpg"
    for seed, name in enumerate(names, 1):
        make_noisy_image(RED, seed=seed).save(directory / name, exif=exif.tobytes())
    screenshot = make_noisy_image(RED, (30, 65)).convert("RGBA")
    screenshot.save(directory / "Screenshot 2026-01-02 at 10.11.12.png")
    live_photo_clip = write_video(directory / "clip.avi", [np.asarray(make_noisy_image(RED))] * 5)
    live_photo_clip.rename(directory / "IMG_1.MOV")
    for name in "IMG_1.AAE", ".DS_Store", "._IMG_2.JPG", "Thumbs.db":
        (directory / name).write_bytes(b"\0\5\x16\7")
    return directory


@pytest.mark.usefixtures("minimal_schedule")
@pytest.mark.parametrize("command", ["capture", "optimize", "evaluate", "attack"])
def test_phone_export_is_read_without_leaking_metadata_or_paths(
    run_cli, phone_directory, tmp_path, command
):
    arguments = {
        "capture": [],
        "optimize": ["--art", phone_directory / "IMG_2.JPG", "--method", "advpatch"],
        "evaluate": ["--label", 0],
        "attack": ["pgd"],
    }[command]
    result = run_cli(command, *arguments, phone_directory, *MODEL_ARGUMENTS, "--out", tmp_path)
    assert result.exit_code == 0
    assert "\x1b" not in result.stdout + result.stderr

    (record,) = (json.loads(file.read_bytes()) for file in tmp_path.glob("*.json"))
    photo_count = len(record["backgrounds"]) if command == "optimize" else record["n"]
    assert photo_count == PHONE_PHOTO_COUNT

    private_strings = "SECRET", "alice", str(tmp_path.parent), str(REPOSITORY_ROOT)
    for file in tmp_path.rglob("*"):
        content = file.read_bytes() if file.is_file() else b""
        assert not [text for text in private_strings if text.encode() in content], file
        if file.suffix == ".html":
            assert b"[red]<b>" not in content


@pytest.mark.parametrize("command", [["capture"], ["evaluate", "--label", 0], ["attack", "pgd"]])
def test_input_directory_is_rejected_as_output_directory(run_cli, phone_directory, command):
    original_files = {file: file.read_bytes() for file in phone_directory.iterdir()}
    result = run_cli(*command, phone_directory, *MODEL_ARGUMENTS, "--out", phone_directory)
    assert "is not empty" in result.stderr
    assert "--out" in result.stderr
    assert {file: file.read_bytes() for file in phone_directory.iterdir()} == original_files


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems reject such a file name.")
def test_non_utf8_file_name_is_escaped_in_results(tmp_path):
    photo = tmp_path / os.fsdecode(b"caf\xe9.jpg")
    make_noisy_image(RED).save(photo)
    evaluation = physpatch.evaluate(photo, label=0, out=tmp_path / "evaluation", **TOY_OPTIONS)
    assert evaluation.shots[0].file == r"caf\xe9.jpg"
    assert physpatch.capture(photo, out=tmp_path / "scene", **TOY_OPTIONS).n == 1
    assert physpatch.attack("pgd", photo, out=tmp_path / "attack", **TOY_OPTIONS).n == 1


@pytest.mark.parametrize(
    ("expression", "expected_cause"),
    [
        ("images.mean((2, 3)) / 0 * 0", "NaN"),
        ("images", "one logit per class"),
        # Only the probe images have a black pixel.
        ("raise_out_of_memory() if images.min() else images.mean((2, 3))", "Out of memory"),
    ],
)
def test_broken_model_produces_error_of_at_most_two_lines(
    run_cli, tmp_path, expression, expected_cause
):
    (tmp_path / "network.py").write_text(BROKEN_MODEL_TEMPLATE.format(expression=expression))
    for seed in range(4):
        make_noisy_image(RED, seed=seed).save(tmp_path / f"{seed}.png")
    model = f"{tmp_path}/network.py:Network"
    result = run_cli("evaluate", tmp_path, "--label", 0, "--model", model, "--input-size", 32)
    assert result.exit_code == 1
    assert not result.stdout
    assert expected_cause in result.stderr
    assert len(result.stderr.splitlines()) <= 2
