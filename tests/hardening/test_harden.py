"""`harden`: its files, its accuracy limit, resuming, and its judgement of the result."""

import copy
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import physpatch
from physpatch import UserError
from physpatch.hardening import adaptive_attack, training
from physpatch.hardening.adaptive_attack import find_critical_area
from physpatch.hardening.trainer import AdversarialTrainer
from physpatch.reporting.hardening import build_hardening_headline, collect_hardening_notes
from physpatch.schemas.records import Rate
from tests.support.color_datasets import CLASS_NAMES, NETWORK_MODEL, create_network, write_dataset
from tests.support.color_detector import export_detector
from tests.support.exports import export_onnx
from tests.support.toy import TOY_MODEL


@pytest.fixture(scope="module", autouse=True)
def short_attack():
    with pytest.MonkeyPatch.context() as monkeypatch:
        values = {"SCALE_COUNT": 3, "RESTART_STEPS": 2, "FINAL_STEPS": 4, "MIN_SCORED_VIEWS": 12}
        for name, value in values.items():
            monkeypatch.setattr(adaptive_attack, name, value)
        monkeypatch.setattr(training, "MIN_EPOCH_STEPS", 20)
        yield


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    # The first image of each class is in both splits.
    train = write_dataset(root / "train", range(3, 12), contrast=12)
    return train, write_dataset(root / "validation", range(4), contrast=12)


@pytest.fixture(scope="module")
def harden_toy(datasets):
    defaults = {"model": NETWORK_MODEL, "input_size": 32, "classes": CLASS_NAMES, "epochs": 1}

    def harden_model(out, **options):
        return physpatch.harden(datasets[0], validation=datasets[1], out=out, **defaults | options)

    return harden_model


@pytest.fixture(scope="module")
def result(harden_toy, tmp_path_factory):
    return harden_toy(tmp_path_factory.mktemp("hardened"), epochs=5, learning_rate=0.03)


def measure_accuracy(weights_file, directory):
    network = create_network()
    network.load_state_dict(load_file(weights_file))
    dataset = ImageFolder(directory, ToTensor())
    predictions = [CLASS_NAMES[network(image[None]).argmax()] for image, _ in dataset]
    names = [dataset.classes[target] for target in dataset.targets]
    return sum(map(str.__eq__, predictions, names)) / len(names)


def test_saved_weights_need_larger_patch_at_same_accuracy(result, datasets):
    assert result.area_after.area > 1.5 * result.area_before.area
    assert measure_accuracy(result.weights, datasets[1]) == result.accuracy_after.success_rate == 1
    assert result.curve[-1].area > max(result.settings.scale) ** 2
    assert "Left out 3 training images that are also validation images." in result.notes
    assert "data:image/svg+xml" in result.report.read_text()


def test_audit_command_loads_hardened_weights(result):
    arguments = shlex.split(result.audit_commands[1])
    options = {name: arguments[arguments.index(f"--{name}") + 1] for name in ("model", "weights")}
    hardened = create_network()
    hardened.load_state_dict(load_file(result.weights))
    images = torch.rand(2, 3, 32, 32)
    (logits,) = physpatch.load_model(**options, input_size=32).predict(images)
    torch.testing.assert_close(logits, hardened(images), atol=1e-3, rtol=1e-3)


def test_accuracy_limit_holds_after_destructive_training(harden_toy, datasets, tmp_path):
    network = create_network()
    state = copy.deepcopy(network.state_dict())
    result = harden_toy(tmp_path, model=network, learning_rate=5, scale=(0.9, 1))
    assert result.interpolation < 1
    assert measure_accuracy(result.weights, datasets[1]) == 1
    torch.testing.assert_close(network.state_dict(), state, atol=0, rtol=0)


def test_resumed_training_equals_uninterrupted_training(harden_toy, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL_S", 0)
    expected = harden_toy(tmp_path / "whole", max_accuracy_drop=1)
    steps = []
    take_step = AdversarialTrainer.step

    def interrupt_once(trainer, *batch):
        steps.append(trainer.step_count)
        if len(steps) == 8:
            raise KeyboardInterrupt
        return take_step(trainer, *batch)

    monkeypatch.setattr(AdversarialTrainer, "step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        harden_toy(tmp_path / "resumed", max_accuracy_drop=1)
    with pytest.raises(UserError, match="different settings"):
        harden_toy(tmp_path / "resumed", max_accuracy_drop=1, seed=1)
    resumed = harden_toy(tmp_path / "resumed", max_accuracy_drop=1)
    assert resumed.weights.read_bytes() == expected.weights.read_bytes()
    assert harden_toy(tmp_path / "resumed", max_accuracy_drop=1) == resumed
    assert steps == [*range(8), *range(7, 20)]


def test_untrainable_models_are_rejected_before_any_output(harden_toy, tmp_path):
    classifier_file = export_onnx(
        create_network(), tmp_path / "net.onnx", example=torch.zeros(1, 3, 32, 32)
    )
    for options, message in [
        ({"model": classifier_file, "normalize": "none"}, r"(?s)exported file.*PatchAdversary"),
        ({"model": export_detector(tmp_path), "input_size": None}, "(?s)detector.*PatchAdversary"),
        ({"defence": "jpeg"}, "behind a defence"),
        ({"model": TOY_MODEL}, "no weights to train"),
    ]:
        with pytest.raises(UserError, match=message):
            harden_toy(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_directory_of_input_weights_is_not_overwritten(harden_toy, result):
    content = result.weights.read_bytes()
    with pytest.raises(UserError, match="Choose a new directory"):
        harden_toy(result.folder, weights=result.weights, epochs=5, learning_rate=0.03)
    assert result.weights.read_bytes() == content


def test_transferred_patch_above_white_box_one_is_reported_as_masking(result):
    rates = {"after": Rate.from_counts(10, 100), "transferred": Rate.from_counts(60, 100)}
    point = result.curve[0].model_copy(update=rates)
    assert point.is_gradient_masked
    assert point.strongest_after == rates["transferred"]
    masked_result = result.model_copy(update={"is_gradient_masked": True})
    assert "gradient is masked" in build_hardening_headline(masked_result).sentence


@pytest.mark.parametrize(("transferred_count", "has_note"), [(1, False), (2, True)])
def test_transfer_advantage_within_wide_interval_gets_note(result, transferred_count, has_note):
    rates = {"after": Rate.from_counts(1, 6), "transferred": Rate.from_counts(transferred_count, 6)}
    point = result.curve[0].model_copy(update=rates)
    assert not point.is_gradient_masked
    notes = collect_hardening_notes(
        result.model_copy(update={"curve": [point]}),
        missing_class_count=0,
        excluded_count=0,
        unreadable_files=[],
    )
    assert ("may be masked" in notes[0]) is has_note


@pytest.mark.parametrize(
    ("counts", "expected"), [((25, 75), "2%"), ((60, 90), "below 1%"), ((0, 40), "above 4%")]
)
def test_critical_area_is_interpolated_geometrically(counts, expected):
    rates = [Rate.from_counts(count, 100) for count in counts]
    assert find_critical_area(list(zip((0.01, 0.04), rates, strict=True))).summary == expected


def test_two_processes_train_one_model(datasets, tmp_path):
    script = tmp_path / "harden.py"
    script.write_text(
        "from physpatch.cli.main import main\n"
        "from physpatch.hardening import adaptive_attack as attack\n"
        "attack.SCALE_COUNT = attack.RESTART_STEPS = attack.FINAL_STEPS = 2\n"
        "main()\n"
    )
    (tmp_path / "classes.txt").write_text("\n".join(CLASS_NAMES))
    command = [
        *(sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"),
        *("--num_processes", "2", "--main_process_port", "29517", script),
        *("harden", datasets[0], "--validation", datasets[1], "--out", tmp_path / "out", "--json"),
        *("--model", NETWORK_MODEL, "--input-size", "32", "--classes", tmp_path / "classes.txt"),
        *("--epochs", "1", "--max-accuracy-drop", "1"),
    ]
    stdout = subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(stdout)["steps"] == 48
    weights = load_file(Path(tmp_path, "out/model.safetensors"))
    assert not torch.equal(weights["0.weight"], create_network().state_dict()["0.weight"])
