"""Stored records open in every released format, and opening one never executes code."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import timm
import torch

import physpatch
from physpatch import UserError
from tests.support.paths import STORED_DIRECTORY
from tests.support.toy import TOY_OPTIONS


class PicklePayload:
    """Unpickling this creates the directory `executed` in the working directory."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.fixture(scope="module")
def run_with_local_model(tmp_path_factory):
    """A copy of the stored run whose model is a timm directory inside the run."""
    run_directory = shutil.copytree(STORED_DIRECTORY / "run", tmp_path_factory.mktemp("a") / "run")
    (run_directory / "model").mkdir()
    network = timm.create_model("test_resnet")
    torch.nn.init.zeros_(network.fc.bias)
    timm.models._hub.save_for_hf(network, run_directory / "model", safe_serialization=False)
    record = json.loads((run_directory / "run.json").read_text())
    record["models"] = [{"name": "model", "kind": "folder"}]
    record["settings"]["classes"] = None
    record["aim"] = {"label": {"index": 0, "name": "tench"}, "target": None}
    (run_directory / "run.json").write_text(json.dumps(record))
    # The run must be valid, so that each test's error is caused by the file that it replaces.
    assert physpatch.evaluate(STORED_DIRECTORY / "shots", run=run_directory).n == 3
    return run_directory


@pytest.mark.parametrize("filename", ["profile.json", "run.json", "model/pytorch_model.bin"])
def test_pickle_in_run_directory_is_never_executed(
    run_with_local_model, toy_inputs, tmp_path, monkeypatch, filename
):
    monkeypatch.chdir(tmp_path)
    run_directory = shutil.copytree(run_with_local_model, tmp_path / "run")
    if filename.endswith(".bin"):
        torch.save(PicklePayload(), run_directory / filename)
    else:
        (run_directory / filename).write_bytes(pickle.dumps(PicklePayload()))
    with pytest.raises(UserError, match="Cannot"):
        physpatch.evaluate(toy_inputs.photos, run=run_directory)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("load_record", "filename"),
    [(physpatch.load_run, "run.json"), (physpatch.load_profile, "profile.json")],
)
def test_format_1_record_round_trips_without_loss(load_record, filename):
    file = STORED_DIRECTORY / "run" / filename
    assert json.loads(load_record(file).to_json()).items() >= json.loads(file.read_bytes()).items()


@pytest.mark.usefixtures("minimal_schedule")
def test_format_1_run_and_scene_work_after_relocation(tmp_path):
    stored = shutil.copytree(STORED_DIRECTORY, tmp_path / "relocated")
    sheet = physpatch.print_sticker(stored / "run", control=True, out=tmp_path / "sheet.pdf")
    assert sheet.read_bytes().startswith(b"%PDF")

    # Format 1 has no signatures, so the model is identified by its stored name, `toy.py:load`.
    (tmp_path / "toy.py").write_text("from tests.support.toy import load_model as load")
    model = f"{tmp_path}/toy.py:load"
    refined_run = physpatch.refine(
        stored / "run", stored / "shots", model=model, out=tmp_path / "refined"
    )
    assert len(refined_run.backgrounds) == 4
    assert refined_run.settings.masked

    options = TOY_OPTIONS | {"art": refined_run.artwork, "method": "advpatch"}
    new_run = physpatch.optimize(stored / "scene", out=tmp_path / "new", **options)
    assert new_run.aim.label.index == 0


def test_scene_in_newer_format_is_rejected(toy_inputs, tmp_path):
    scene_directory = shutil.copytree(STORED_DIRECTORY / "scene", tmp_path / "scene")
    (scene_directory / "scene.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="newer physpatch"):
        physpatch.optimize(scene_directory, art=toy_inputs.art, out=tmp_path / "run", **TOY_OPTIONS)
