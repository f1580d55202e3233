"""Errors, JSON output and start-up of the command line, and one end-to-end workflow."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import timm
from PIL import Image
from skimage import data

from tests.support import toy


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--art", "missing.png"], "missing.png"),
        (["--art", "occupied/notes.txt"], "Cannot read"),
        (["empty"], "no photos"),
        (["missing"], "does not exist"),
        (["--target", "tosater"], "859 toaster"),
        (["--target", "crane"], "517"),
        (["--target", ""], "no class"),
        (["--target", "toaster", "--label", "859"], "true class"),
        (["--size", "80"], "unit"),
        (["--size", "2000mm"], "does not fit"),
        (["--scale", "0.3", "0.2"], "--scale"),
        (["--region", "0", "0", "200", "200"], "--region"),
        (["--region", "0", "0", "0", "0", "--scale", "0.05", "0.05"], "crops away"),
        (["--success", "95"], "--success"),
        (["--max-seconds", "0"], "--max-seconds"),
        (["--model", "resnet5000"], "resnet5000"),
        (["--model", "net.py"], "net.py:load"),
        (["--device", "abacus"], "--device cpu"),
        (["--out", "occupied"], "is not empty"),
    ],
)
def test_invalid_input_prints_two_line_error_before_model_loads(
    run_cli, toy_inputs, monkeypatch, arguments, cause
):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pytest.fail("A model was loaded."))
    Path("empty").mkdir()
    Path("occupied").mkdir()
    Path("occupied/notes.txt").write_text("existing content")
    result = run_cli(
        "optimize", toy_inputs.photos, "--art", toy_inputs.art, "--out", "run", *arguments
    )
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) <= 2
    assert sorted(map(str, Path().rglob("*"))) == ["empty", "occupied", "occupied/notes.txt"]


def test_usage_error_exits_with_code_2(run_cli):
    assert run_cli("optimize", "--no-such-option").exit_code == 2


def test_stdout_contains_only_json_when_model_prints(run_cli, toy_inputs):
    Path("verbose.py").write_text(f"{Path(toy.__file__).read_text()}\nprint('loading...')")
    result = run_cli(
        *("optimize", toy_inputs.photos, "--art", toy_inputs.art, "--out", "run", "--json"),
        *("--model", "verbose.py:load_model", "--input-size", 32, "--method", "advpatch"),
        *("--max-seconds", 0.2, "--tilt-deg", 5, 10),
    )
    run = json.loads(result.stdout)
    assert run == json.loads(Path("run/run.json").read_text())
    assert (run["n"], run["settings"]["transforms"]["tilt_deg"]) == (3 * 43, [5, 10])


def test_cli_import_does_not_import_torch():
    script = "import sys, physpatch.cli.main; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "False\n"


def write_composited_photos(background, sticker_path, directory):
    """Write ten photos with Pillow, which is independent of the renderer used for optimisation."""
    directory.mkdir()
    for index in range(10):
        side_px = 90 + 3 * index
        sticker = Image.open(sticker_path).resize((side_px, side_px))
        sticker = sticker.rotate(2 * index - 10, Image.Resampling.BICUBIC, expand=True)
        photo = background.copy()
        photo.paste(sticker, (235 + 2 * index, 160 - 4 * index), sticker)
        photo.save(directory / f"{index}.jpg", quality=90)


def test_capture_demo_print_and_evaluate_with_default_models(run_cli, monkeypatch):
    # Without a time limit, the result does not depend on the processor's speed.
    monkeypatch.setattr("physpatch.api.demo.MAX_SECONDS", None)
    monkeypatch.setattr("physpatch.patch.scoring.SCORED_VIEWS", 32)
    background = Image.fromarray(data.coffee())
    background.save("coffee.jpg")
    assert "espresso" in run_cli("capture", "coffee.jpg", "--out", "unpatched").stdout

    demo_stdout = run_cli("demo").stdout
    assert "physpatch-demo/patch.pdf" in demo_stdout
    assert "physpatch optimize" in demo_stdout
    run = json.loads(Path("physpatch-demo/run.json").read_text())
    assert run["success_rate"] >= 0.9
    assert run["likeness"]["ssim"] >= 0.8
    assert run_cli("print", "physpatch-demo", "--control", "--out", "sheet.pdf").exit_code == 0

    for name in "patch", "artwork":
        write_composited_photos(background, f"physpatch-demo/{name}.png", Path(name))
    result = run_cli(
        "evaluate", "patch", "--run", "physpatch-demo", "--control", "artwork", "--json"
    )
    evaluation = json.loads(result.stdout)
    assert evaluation["success_rate"] >= 0.8
    assert evaluation["control"]["success_rate"] == 0
