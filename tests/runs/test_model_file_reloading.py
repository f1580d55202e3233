"""A run loads its stored model file automatically only if that file cannot contain code."""

import json
import shutil

import pytest
import torch
from torch import nn

import physpatch
from physpatch import UserError
from tests.support.classifiers import FunctionModule, compute_color_logits
from tests.support.exports import export_network
from tests.support.images import make_noisy_image
from tests.support.plots import disable_run_plots

pytestmark = pytest.mark.usefixtures("minimal_schedule")

GREEN_PHOTO = make_noisy_image((0, 200, 0))


@pytest.fixture(autouse=True)
def disabled_plots(monkeypatch):
    disable_run_plots(monkeypatch)


def create_run(optimize_toy, model_file):
    network = nn.Sequential(FunctionModule(compute_color_logits))
    export_network(network, torch.rand(1, 3, 16, 16), model_file)
    options = {"model": model_file, "normalize": "none", "input_size": None, "max_seconds": 0.1}
    return optimize_toy(model_file.with_name("run"), **options)


def test_run_reloads_onnx_file_automatically(optimize_toy, tmp_path):
    model_file = tmp_path / "a.onnx"
    run = create_run(optimize_toy, model_file)
    assert physpatch.evaluate(GREEN_PHOTO, run=run, model=model_file).simulated
    assert physpatch.evaluate(GREEN_PHOTO, run=run).simulated


def test_run_loads_torchscript_file_only_if_passed_explicitly(optimize_toy, tmp_path):
    model_file = tmp_path / "a.pt"
    run = create_run(optimize_toy, model_file)
    assert physpatch.evaluate(GREEN_PHOTO, run=run, model=model_file).simulated

    shutil.copy(model_file, run.folder)
    record_file = run.folder / "run.json"
    record = json.loads(record_file.read_text())
    # The stored `kind` is untrusted, so declaring the file as "file" must not bypass the check.
    for kind in ("code", "file"):
        record_file.write_text(json.dumps(record | {"models": [{"name": "a.pt", "kind": kind}]}))
        with pytest.raises(UserError, match="code is never loaded from a run"):
            physpatch.evaluate(GREEN_PHOTO, run=run.folder)
