import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from physpatch.cli.output import format_command

from tests.support.images import make_noisy_image
from tests.support.photos import BLUE, GREEN, RED, write_photos
from tests.support.toy import TOY_MODEL

JSON_ARGUMENTS = "--label", 0, "--model", TOY_MODEL, "--json"
PRINTING_MODEL_SOURCE = """
from torch import nn

class PrintingClassifier(nn.Module):
    def forward(self, images):
        print("…")
        return 200 * images.mean((2, 3))

def load_model():
    return PrintingClassifier()
"""


def test_control_option_consumes_all_following_files(run_cli, tmp_path):
    photos = write_photos(tmp_path / "a", GREEN)
    control = write_photos(tmp_path / "b", RED, RED, RED)
    process = run_cli("evaluate", photos, "--control", *control.iterdir(), *JSON_ARGUMENTS)
    result = json.loads(process.stdout)
    assert (result["n"], result["success_rate"], result["control"]["n"]) == (1, 1, 3)


@pytest.mark.parametrize("arguments", [["--control", "b", "c"], ["--control=b", "c"]])
def test_control_option_consumes_all_following_directories(
    run_cli, tmp_path, monkeypatch, arguments
):
    monkeypatch.chdir(tmp_path)
    for name, color in ("a", GREEN), ("b", RED), ("c", BLUE):
        write_photos(tmp_path / name, color)
    result = json.loads(run_cli("evaluate", "a", *arguments, *JSON_ARGUMENTS).stdout)
    assert (result["n"], result["control"]["n"]) == (1, 2)


def test_json_is_valid_with_cp1252_stdout_and_model_that_prints(tmp_path):
    filename = "café 写真.png"
    make_noisy_image(RED).save(tmp_path / filename)
    (tmp_path / "net.py").write_text(PRINTING_MODEL_SOURCE, "utf-8")
    command = [Path(sys.executable).with_name("physpatch"), "evaluate", tmp_path, "--json"]
    command += ["--label", "0", "--model", f"{tmp_path}/net.py:load_model"]
    stdout = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert json.loads(stdout)["shots"][0]["file"] == filename


def test_format_command_uses_windows_quoting(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    _, arguments = format_command(r"C:\runs\a", "my mug").split(maxsplit=1)
    assert arguments == r'C:\runs\a "my mug"'
