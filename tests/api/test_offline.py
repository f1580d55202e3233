"""Cached models load without network access, and a cache miss is reported clearly."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import close_session, constants

import physpatch
from physpatch.config import DEFAULT_OPTIMIZATION
from physpatch.diffusion.prior import load_prior

TIMM_MODEL = "resnet18.a1_in1k"


def predict_black_image(model_name):
    return physpatch.load_model(model_name).predict(torch.zeros(1, 3, 224, 224))


def test_offline_mode_requires_cached_weights(run_cli, toy_inputs, tmp_path, monkeypatch):
    predict_black_image(TIMM_MODEL)  # This fills the cache.
    arguments = "evaluate", toy_inputs.photos, "--label", 0, "--model", TIMM_MODEL
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run_cli(*arguments).exit_code == 0

    # A subprocess also shows any warnings that libraries print to stderr.
    command = [Path(sys.executable).with_name("physpatch"), *map(str, arguments)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 2
    assert "network" in result.stderr


def test_cached_models_open_no_connection(monkeypatch):
    def load_networks():
        load_prior(DEFAULT_OPTIMIZATION.prior, torch.device("cpu"))
        predict_black_image("microsoft/resnet-50")

    load_networks()  # This fills the cache.
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A socket was opened."))
    close_session()  # Otherwise a pooled connection could be reused without a call to `connect`.
    load_networks()
