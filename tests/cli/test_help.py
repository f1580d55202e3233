import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from physpatch.cli.main import app

import physpatch


def iter_command_paths(command, *path):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_command_paths(subcommand, *path, name)


COMMAND_PATHS = list(iter_command_paths(typer.main.get_command(app)))


@pytest.mark.parametrize("command_path", COMMAND_PATHS, ids=" ".join)
def test_help_of_every_command_has_example(run_cli, command_path):
    unwrapped_help = " ".join(run_cli(*command_path, "--help").stdout.split())
    assert " ".join(["Example: physpatch", *command_path]) in unwrapped_help


def test_version_option_prints_package_version(run_cli):
    assert run_cli("--version").stdout == f"physpatch {physpatch.__version__}\n"


def test_bash_completion_lists_matching_subcommands():
    environment = os.environ | {
        "_PHYSPATCH_COMPLETE": "complete_bash",
        "COMP_WORDS": "physpatch calibrate pre",
        "COMP_CWORD": "2",
    }
    executable = Path(sys.executable).with_name("physpatch")
    output = subprocess.check_output([executable], env=environment, text=True)
    assert output.split() == ["preview"]
