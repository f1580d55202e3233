"""The `attack` and `compare` commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import physpatch
from physpatch import UserError
from tests.support import toy
from tests.support.attack_data import IMAGE_SIZE, read_csv_rows, write_margin_dataset
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_MODEL, TOY_OPTIONS

TOY_SOURCE = Path(toy.__file__).read_text()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A temporary working directory with the toy dataset in `images` and its `classes.txt`."""
    monkeypatch.chdir(tmp_path)
    write_margin_dataset(Path("images"))
    Path("classes.txt").write_text("red\ngreen\nblue")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--eps", "16"], "16/255"),
        (["--mask", "small.png"], "5 x 5"),
        (["--label", "7"], "no class"),
        (["--classes", "animals.txt"], "is not a valid label"),
        (["--label", "0", "--metric", "beauty"], "--metric beauty"),
    ],
)
def test_invalid_input_is_rejected_before_output_is_created(run_cli, arguments, cause):
    Image.new("L", (5, 5), 255).save("small.png")
    Path("animals.txt").write_text("cat\ndog\nowl")
    result = run_cli("attack", "pgd", "images", "--model", TOY_MODEL, "--out", "out", *arguments)
    assert result.exit_code == 1
    assert cause in result.stderr
    assert not Path("out").exists()


def test_error_names_option_on_command_line_and_keyword_in_python(run_cli):
    result = run_cli(
        "attack", "mpa", "images", "--model", TOY_MODEL, "--eps-linf", "16", "--out", "out"
    )
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: --eps-linf 16 allows any image")

    with pytest.raises(UserError, match=r"^eps_linf=16 allows any image") as error_info:
        physpatch.attack("mpa", "images", out="out", eps_linf=16, **TOY_OPTIONS)
    assert "--" not in str(error_info.value)


def test_attack_prints_epsilon_and_linf_distortion_as_fractions(run_cli):
    result = run_cli(
        *("attack", "pgd", "images", "--eps", 8 / 255, "--no-early-stop", "--out", "out"),
        *("--model", TOY_MODEL, "--input-size", 32, "--classes", "classes.txt"),
    )
    assert result.stdout.startswith("pgd, linf epsilon 8/255, 10 steps:\n")
    assert "adversarial/  linf 8/255, l2 " in result.stdout


def test_two_processes_match_single_process_and_print_only_json(tiny_prior):
    # Some torch versions write a Gloo banner to file descriptor 1. This model does the same.
    Path("model.py").write_text(f"{TOY_SOURCE}\nimport os\nos.write(1, b'native banner\\n')\n")
    Path("flat").mkdir()
    for seed in range(70):  # This makes two batches.
        make_noisy_image((128 + seed, 120, 60), IMAGE_SIZE, seed).save(f"flat/{seed}.png")
    expected = physpatch.attack(
        "diff-pgd", "flat", out="single", model=TOY_MODEL, input_size=32, prior=tiny_prior, steps=2
    )
    command = [
        *(sys.executable, "-m", "accelerate.commands.launch"),
        *("--multi_gpu", "--num_processes", "2", "--no_python"),
        Path(sys.executable).with_name("physpatch"),
        *("attack", "diff-pgd", "flat", "--out", "distributed", "--json"),
        *("--model", "model.py:load_model", "--input-size", "32"),
        *("--prior", tiny_prior, "--steps", "2"),
    ]
    stdout = subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(stdout)["success_rate"] == expected.success_rate
    assert read_csv_rows(Path("distributed")) == read_csv_rows(expected.folder)


def test_compare_applies_limit_logs_progress_and_exports_tables(run_cli, monkeypatch):
    monkeypatch.setattr("physpatch.progress.LOG_INTERVAL_S", 0)
    Path("a_b&c.py").write_text(TOY_SOURCE)  # LaTeX requires both `_` and `&` to be escaped.
    result = run_cli(
        *("compare", "images", "--attack", "pgd", "--defence", "none", "--limit", 2),
        *("--model", "a_b&c.py:load_model", "--input-size", 32, "--classes", "classes.txt"),
        *("--out", "out"),
    )
    assert "Comparing on 2 images will take about" in result.stderr
    assert "--limit, --no-curves and --defence none shorten it" in result.stderr
    assert "pgd: 100% done" in result.stderr
    assert "| pgd | none | 100% [16, 100] |" in Path("out/results.md").read_text()
    assert r"Defence & a\_b\&c.py:load\_model \\" in Path("out/results.tex").read_text()
