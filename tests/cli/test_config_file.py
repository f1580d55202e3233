"""`--config FILE`, variadic options and the panels of `--help`."""

import json
import re
from pathlib import Path

import pytest
import typer
from physpatch.cli.main import app

import physpatch
from tests.support.toy import TOY_MODEL

OPTIMIZE_ARGUMENTS = ("optimize", "photos", "--art", "art.png", "--out", "run")


def list_command_paths(command, path=()):
    """Return the argument sequence of every leaf command, such as `("attack", "pgd")`."""
    if not hasattr(command, "commands"):
        return [path]
    return [
        subpath
        for name, subcommand in command.commands.items()
        for subpath in list_command_paths(subcommand, (*path, name))
    ]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def capture_keywords(run_cli, monkeypatch):
    """A function that runs a command with a config file, and returns the API call's keywords."""

    def run_command(config, *arguments):
        keywords = {}

        def record_call(**options):
            keywords.update(options)
            raise typer.Exit

        monkeypatch.setattr(physpatch, arguments[0], record_call)
        Path("config.toml").write_bytes(config.encode())
        result = run_cli(*arguments, "--config", "config.toml")
        assert result.exit_code == 0, result.stderr
        return keywords

    return run_command


def test_config_supplies_model_options_to_evaluate(run_cli, toy_inputs):
    Path("classes.txt").write_text("red\ngreen\nblue\n")
    Path("model.toml").write_text(
        f"model = '{TOY_MODEL}'\ninput-size = 32\nclasses = 'classes.txt'\n"
        "json = true\neps = '8/255'\n"
    )
    result = run_cli("evaluate", toy_inputs.photos, "--label", "green", "--config", "model.toml")
    assert json.loads(result.stdout)["success_rate"] == 1


def test_config_is_equivalent_to_command_line_options(capture_keywords):
    config = """\ufeff
        model = ["a", "b"]
        input_size = 112
        multi-label = true
        bgr = false
        scale = [0.4, 0.5]
        target = 187
        seed = 3
        art = "art.png"
        out = "run"
    """
    options = "--model a --model b --input-size 112 --multi-label --scale 0.4 0.5 --target 187"
    expected = capture_keywords("", *OPTIMIZE_ARGUMENTS, *options.split(), "--seed", 3)
    assert (expected["model"], expected["scale"], expected["seed"]) == (["a", "b"], (0.4, 0.5), 3)
    assert capture_keywords(config, "optimize", "photos") == expected


def test_command_line_overrides_config(capture_keywords):
    config = "model = ['a', 'b']\nseed = 3\nbgr = true\nweights = '~/best.ckpt'"
    keywords = capture_keywords(
        config, *OPTIMIZE_ARGUMENTS, "--model", "c", "--seed", 0, "--no-bgr"
    )
    assert (keywords["model"], keywords["seed"]) == (["c"], 0)
    assert "bgr" not in keywords
    assert Path(keywords["weights"]) == Path.home() / "best.ckpt"


def test_command_tables_override_shared_keys(capture_keywords):
    config = "seed = 1\n[attack]\nseed = 2\nsteps = 5\n[attack.pgd]\nseed = 3\nearly-stop = false"
    pgd = capture_keywords(config, "attack", "pgd", "images", "--out", "out")
    mpa = capture_keywords(config, "attack", "mpa", "images", "--out", "out")
    assert (pgd["seed"], pgd["steps"], pgd["early_stop"]) == (3, 5, False)
    assert (mpa["seed"], mpa["steps"]) == (2, 5)
    assert "early_stop" not in mpa
    assert capture_keywords(config, *OPTIMIZE_ARGUMENTS)["seed"] == 1


def test_shared_defence_key_sets_model_defence_in_compare(capture_keywords):
    config = "defence = 'jpeg'\nattack = 'pgd'\n[compare]\ndefence = ['none', 'lgs']"
    keywords = capture_keywords(config, "compare", "images", "--out", "out")
    assert (keywords["defence"], keywords["defences"]) == ("jpeg", ["none", "lgs"])
    assert keywords["attacks"] == ["pgd"]


@pytest.mark.parametrize("arguments", [("--on", "a", "b"), ("--on=a", "b")])
def test_variadic_option_consumes_paths_until_next_option(capture_keywords, arguments):
    keywords = capture_keywords("", "score", *arguments, "--label", "mug", "run")
    assert (keywords["on"], keywords["run"]) == ([Path("a"), Path("b")], Path("run"))


def test_config_is_never_loaded_implicitly(run_cli):
    for filename in "physpatch.toml", "config.toml", "pyproject.toml":
        Path(filename).write_text("json = true")
    assert run_cli("calibrate", "marker", "--out", "a.pdf").stdout.startswith("Wrote")
    result = run_cli("calibrate", "marker", "--out", "b.pdf", "--config", "physpatch.toml")
    assert json.loads(result.stdout) == {"pdf": "b.pdf"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("normalise = 'none'", "'normalise' is not an option.\nDid you mean 'normalize'?"),
        ("config = 'other.toml'", "'config' is not an option"),
        ("[optimise]\nseed = 1", "[optimise] is not a command.\nDid you mean 'optimize'?"),
        ("[attack.pgd]\nart = 'a.png'", "'art' in [attack.pgd] is not an option"),
        ("input-size = 32\ninput_size = 64", "set twice"),
        ("model = resnet18", "line 1"),
        ("seed = 'one'", "seed = 'one' is invalid"),
        ("seed = 1.5", "seed = 1.5 is invalid"),
        ("seed = true", "expected one string or number"),
        ("bgr = 'false'", "expected true or false"),
        ("scale = 0.3", "expected an array of 2 values"),
        ("scale = [0.3, 'large']", "scale = [0.3, 'large'] is invalid"),
        ("classes = ['red', 'green']", "expected one string or number"),
        ("method = 'msd'", "move it to that command's [table]"),
        (None, "No such file"),
    ],
)
def test_invalid_config_prints_cause_and_hint(run_cli, config, cause):
    if config:
        Path("config.toml").write_text(config)
    result = run_cli(*OPTIMIZE_ARGUMENTS, "--config", "config.toml")
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 2)
    assert cause in result.stderr
    assert "config.toml" in result.stderr


@pytest.mark.parametrize("command", list_command_paths(typer.main.get_command(app)), ids=" ".join)
def test_every_command_accepts_config_with_model_options(run_cli, command):
    Path("model.toml").write_text("model = 'resnet18'\nweights = 'a.pth'\nbgr = true")
    result = run_cli(*command, "--config", "model.toml", "--help")
    assert result.exit_code == 0
    assert "--config FILE" in result.stdout


def test_help_lists_model_panel_first_and_printer_ranges_last(run_cli):
    help_text = run_cli("optimize", "--help").stdout
    _, *sections = re.split(r"^(\w[\w ]*):\n", help_text, flags=re.MULTILINE)
    panels = {
        title: re.findall(r"^  (--[\w-]+)", body, re.MULTILINE)
        for title, body in zip(sections[::2], sections[1::2], strict=True)
    }
    assert list(panels)[:2] == ["Arguments", "Model"]
    assert list(panels)[-1] == "Printer ranges"
    assert panels["Model"][:2] == ["--model", "--weights"]
    assert "--ink-black" in panels["Printer ranges"]
    assert {"--art", "--config", "--help"} < set(panels["Options"])
