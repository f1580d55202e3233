"""Stored results, class names and labels apply only to the model that they were recorded for."""

import json
import sys

import pytest

import physpatch
from physpatch import UserError
from tests.support.photos import GREEN, write_photos
from tests.support.toy import TOY_MODEL, TOY_OPTIONS

NETWORK_SOURCE = """import torch
class Net(torch.nn.Module):
    def forward(self, images):
        import arch
        return arch.compute_logits(images)
"""
ARCH_SOURCE = "def compute_logits(images): return 200 * images.mean((2, 3))[:, {channel_order}]"


def write_model_files(directory, channel_order):
    """Write a model whose logits come from a sibling module, and return its `model` argument."""
    directory.mkdir(exist_ok=True)
    (directory / "net.py").write_text(NETWORK_SOURCE)
    (directory / "arch.py").write_text(ARCH_SOURCE.format(channel_order=channel_order))
    return f"{directory}/net.py:Net"


def test_edited_model_cannot_resume_attack(toy_inputs, tmp_path):
    model = write_model_files(tmp_path, [0, 1, 2])
    options = {"model": model, "input_size": 16, "out": tmp_path / "out"}
    assert physpatch.attack("pgd", toy_inputs.photos, **options).n == 3
    assert physpatch.attack("pgd", toy_inputs.photos, **options).n == 3
    write_model_files(tmp_path, [1, 0, 2])
    with pytest.raises(UserError, match="different models"):
        physpatch.attack("pgd", toy_inputs.photos, **options)


def test_sibling_modules_with_same_name_are_isolated_per_model(toy_inputs, tmp_path):
    models = [
        write_model_files(tmp_path / "v1", [0, 1, 2]),
        write_model_files(tmp_path / "v2", [1, 0, 2]),
    ]
    evaluation = physpatch.evaluate(toy_inputs.photos, label=0, model=models, input_size=16)
    assert [result.top[0].index for result in evaluation.shots[0].verdicts] == [0, 1]
    assert "arch" not in sys.modules


def test_different_network_does_not_inherit_class_names(toy_run, tmp_path):
    photos = write_photos(tmp_path / "photos", GREEN)
    model = write_model_files(tmp_path, [1, 0, 2])
    with pytest.raises(UserError, match="class names as classes"):
        physpatch.evaluate(photos, run=toy_run, model=model)
    classes = ["green", "red", "blue"]
    evaluation = physpatch.evaluate(photos, run=toy_run, model=model, classes=classes)
    assert (evaluation.success_rate, evaluation.simulated) == (1, None)


def test_simulated_rate_is_reported_only_with_original_preprocessing(toy_run, tmp_path):
    photos = write_photos(tmp_path / "photos", GREEN)
    assert physpatch.evaluate(photos, run=toy_run, model=TOY_MODEL).simulated.n == toy_run.n
    for overrides in {"resize": "pad"}, {"input_size": 48}:
        evaluation = physpatch.evaluate(photos, run=toy_run, model=TOY_MODEL, **overrides)
        assert evaluation.simulated is None


@pytest.mark.usefixtures("minimal_schedule")
@pytest.mark.parametrize("has_label_given_field", [True, False])
def test_optimize_uses_label_passed_to_capture(toy_inputs, tmp_path, has_label_given_field):
    physpatch.capture(toy_inputs.photos, label="blue", out=tmp_path / "scene", **TOY_OPTIONS)
    if not has_label_given_field:
        scene_file = tmp_path / "scene/scene.json"
        document = json.loads(scene_file.read_text())
        del document["label_given"]
        scene_file.write_text(json.dumps(document))
    options = TOY_OPTIONS | {"art": toy_inputs.art, "method": "advpatch"}
    run = physpatch.optimize(tmp_path / "scene", out=tmp_path / "run", **options)
    assert run.aim.label.name == "blue"


def test_scene_captured_with_another_model_requires_model_option(toy_inputs, tmp_path):
    physpatch.capture(toy_inputs.photos, out=tmp_path / "scene", **TOY_OPTIONS)
    with pytest.raises(UserError, match=r"(?s)captured with toy\.py:load_model.*Set model"):
        physpatch.optimize(tmp_path / "scene", art=toy_inputs.art, out=tmp_path / "run")
