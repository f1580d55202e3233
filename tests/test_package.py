"""The package's installation metadata and public namespace."""

import tomllib

import physpatch
from tests.support.paths import REPOSITORY_ROOT


def test_pyproject_lists_every_package():
    packages = {
        ".".join(path.parent.relative_to(REPOSITORY_ROOT).parts)
        for path in REPOSITORY_ROOT.glob("physpatch/**/*.py")
    }
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    assert set(project["tool"]["setuptools"]["packages"]) == packages | {"physpatch.cli"}


def test_every_public_function_has_docstring_example():
    names = [name for name in dir(physpatch) if name[0].islower()]
    assert {"optimize", "attack", "load_model", "load_run"} < set(names)
    for name in names:
        assert f"physpatch.{name}(" in getattr(physpatch, name).__doc__
