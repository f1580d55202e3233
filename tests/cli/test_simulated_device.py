"""Each command that runs a model gives the same results on a second device as on the CPU."""

import json
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import physpatch
from physpatch.hardening import adaptive_attack, training
from physpatch.imaging.conversion import to_tensor
from physpatch.patch import methods
from physpatch.patch.config import ScheduleConfig
from physpatch.runs import optimization
from tests.support.coarse_runs import COARSE_CONFIG, use_coarse_runs
from tests.support.color_datasets import CLASS_NAMES, NETWORK_MODEL, create_network, write_dataset
from tests.support.images import make_noisy_image
from tests.support.photo_simulator import load_cat_image, make_square_corners, simulate_photo
from tests.support.simulated_device import DEVICE, simulate_device
from tests.support.toy import TOY_MODEL, MeanColorClassifier

MODEL_ARGUMENTS = "--model", TOY_MODEL, "--input-size", 32
RATE_TOLERANCE = 0.04


@pytest.fixture
def run_on_both_devices(run_cli, tmp_path, monkeypatch):
    """A function that runs a command on the CPU and on the device, and returns both results."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr("physpatch.patch.scoring.SCORED_VIEWS", 32)
    monkeypatch.setattr("physpatch.patch.scoring.MAX_CONTROL_VIEWS", 16)

    def run_command(*arguments):
        results = []
        for device in "cpu", "simulated":
            output_directory = tmp_path / f"{arguments[0]} on {device}"
            options = "--device", device, "--out", output_directory, "--json"
            with simulate_device() if device == "simulated" else nullcontext() as counts:
                result = run_cli(*arguments, *options)
            assert result.exit_code == 0, result.stderr
            assert device == "cpu" or counts["operation"]
            results.append(json.loads(result.stdout))
        return results

    with use_coarse_runs():
        yield run_command
        monkeypatch.undo()  # A later undo would restore the coarse settings that a test replaced.


def assert_patches_agree(tmp_path, command):
    expected, actual = (
        np.asarray(Image.open(tmp_path / f"{command} on {device}" / "patch.png"), float)
        for device in ("cpu", "simulated")
    )
    assert np.abs(actual - expected).mean() < 1


@pytest.mark.parametrize(
    "options",
    [
        ("--wrap", "80mm", "--likeness", 0.3, "--max-seconds", 0.12),
        ("--defence", "lgs", "--max-seconds", 0.1),
        ("--preset", "paper"),
    ],
    ids=lambda options: options[0],
)
def test_optimize_agrees(run_on_both_devices, toy_inputs, tiny_prior, tmp_path, options):
    is_paper_preset = "paper" in options
    expected, actual = run_on_both_devices(
        "optimize",
        toy_inputs.photos,
        *("--art", toy_inputs.art, "--target", 1, "--scale", 0.4, 0.5),
        *("--prior", "none" if is_paper_preset else tiny_prior),
        *(("--max-seconds", 0.05) if is_paper_preset else ()),
        *MODEL_ARGUMENTS,
        *options,
    )
    assert actual["device"] == "simulated"
    assert actual["success_rate"] == pytest.approx(expected["success_rate"], abs=RATE_TOLERANCE)
    assert_patches_agree(tmp_path, "optimize")


def test_capture_and_score_agree(run_on_both_devices, toy_inputs, toy_run):
    expected, actual = run_on_both_devices("capture", toy_inputs.photos, *MODEL_ARGUMENTS)
    assert actual["label"] == expected["label"]
    expected, actual = run_on_both_devices("score", toy_run.folder, "--model", TOY_MODEL)
    assert actual["success_rate"] == pytest.approx(expected["success_rate"], abs=RATE_TOLERANCE)


def test_evaluate_and_refine_agree(run_on_both_devices, optimize_toy, tmp_path):
    run = optimize_toy(tmp_path / "run", art=load_cat_image(), prior="none", max_seconds=0.05)
    (tmp_path / "shots").mkdir()
    for index in range(3):
        background = make_noisy_image((132, 126, 122), (600, 400), seed=index)
        corners = make_square_corners((300, 200), 170, 5 * index)
        photo = simulate_photo(Image.open(run.patch).convert("RGB"), corners, background)
        photo.save(tmp_path / "shots" / f"{index}.jpg")

    arguments = tmp_path / "shots", "--model", TOY_MODEL
    expected, actual = run_on_both_devices("evaluate", *arguments, "--run", run.folder)
    for key in "margin", "simulated_margin":
        expected_margins = [photo[key] for photo in expected["shots"]]
        assert None not in expected_margins
        assert [photo[key] for photo in actual["shots"]] == pytest.approx(
            expected_margins, abs=0.01
        )

    expected, actual = run_on_both_devices("refine", run.folder, *arguments, "--max-seconds", 0.1)
    assert actual["success_rate"] == pytest.approx(expected["success_rate"], abs=RATE_TOLERANCE)
    assert_patches_agree(tmp_path, "refine")


def test_audit_of_objects_together_agrees_with_audit_of_each(
    run_on_both_devices, tmp_path, monkeypatch
):
    short_config = replace(COARSE_CONFIG, schedule=ScheduleConfig(min_steps=32, max_steps=32))
    monkeypatch.setattr(methods, "DEFAULT_CONFIG", short_config)
    search_config = replace(optimization.UNTARGETED_SEARCH, max_probes=1)
    monkeypatch.setattr(optimization, "UNTARGETED_SEARCH", search_config)
    monkeypatch.setattr(optimization, "VALIDATION_VIEWS", 8)
    for label, color in ("0", (140, 122, 122)), ("2", (122, 122, 136)):
        (tmp_path / "objects" / label).mkdir(parents=True)
        make_noisy_image(color).save(tmp_path / "objects" / label / "photo.png")
    arguments = tmp_path / "objects", "--prior", "none", *MODEL_ARGUMENTS
    expected_areas, areas = (
        [result["area"] for result in audit["objects"]]
        for audit in run_on_both_devices("audit", *arguments)
    )
    assert None not in expected_areas
    assert areas == pytest.approx(expected_areas, rel=0.02)


def test_universal_patch_and_its_score_agree(run_on_both_devices, tmp_path):
    dataset = write_dataset(tmp_path / "data", range(6), labels=[0])
    arguments = "--target", 1, "--scale", 0.4, 0.5, "--label", 0, *MODEL_ARGUMENTS
    options = "--universal", "--prior", "none", "--max-seconds", 0.1
    run_on_both_devices("optimize", dataset / "red", *options, *arguments)
    assert_patches_agree(tmp_path, "optimize")
    patch_file = tmp_path / "optimize on cpu/patch.png"
    expected, actual = run_on_both_devices("score", patch_file, "--on", dataset / "red", *arguments)
    assert actual["success_rate"] == pytest.approx(expected["success_rate"], abs=RATE_TOLERANCE)


def test_harden_agrees(run_on_both_devices, tmp_path, monkeypatch):
    for name in "SCALE_COUNT", "RESTART_STEPS", "FINAL_STEPS", "MIN_SCORED_VIEWS":
        monkeypatch.setattr(adaptive_attack, name, 2)
    monkeypatch.setattr(training, "MIN_EPOCH_STEPS", 3)
    (tmp_path / "classes.txt").write_text("\n".join(CLASS_NAMES))
    expected, actual = run_on_both_devices(
        *("harden", write_dataset(tmp_path / "train", range(3), contrast=12), "--epochs", 1),
        *("--max-accuracy-drop", 1),
        *("--validation", write_dataset(tmp_path / "validation", range(3, 6), contrast=12)),
        *("--model", NETWORK_MODEL, "--input-size", 32, "--classes", tmp_path / "classes.txt"),
    )
    assert actual["area_before"] == expected["area_before"]
    expected_weights, weights = (
        load_file(tmp_path / f"harden on {device}/model.safetensors")
        for device in ("cpu", "simulated")
    )
    assert not torch.equal(weights["0.weight"], create_network().state_dict()["0.weight"])
    torch.testing.assert_close(weights["0.weight"], expected_weights["0.weight"], atol=1e-3, rtol=0)


def test_optimize_patch_returns_on_device_of_its_inputs(device_counts):
    backgrounds = to_tensor(make_noisy_image((130, 126, 122), (32, 32)))
    artwork = to_tensor(make_noisy_image((128, 128, 128), (24, 20)))[0]
    states = []
    expected, actual = (
        physpatch.optimize_patch(
            MeanColorClassifier(),
            backgrounds.to(device),
            artwork.to(device),
            target=1,
            transform=lambda images: 0.9 * images,
            loss=lambda patch: patch.square().mean(),
            callback=states.append,
            prior=None,
            max_seconds=0.2,
        )
        for device in ("cpu", DEVICE)
    )
    assert actual.patch.device == states[-1].patch.device == DEVICE
    assert (actual.patch.cpu() - expected.patch).abs().mean() < 1 / 255
