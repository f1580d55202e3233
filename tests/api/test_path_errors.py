"""Handling of invalid paths, unreadable files and files that another process has open."""

from pathlib import Path

import pytest

import physpatch
from physpatch import UserError
from physpatch.schemas.runs import UNSCORED_PATCH_FILENAME
from tests.support.images import make_noisy_image
from tests.support.photos import RED
from tests.support.toy import TOY_OPTIONS

OVERLONG_NAME = "x" * 300


@pytest.mark.parametrize(
    ("source", "out"),
    [
        pytest.param("loop", "out", id="cyclic source"),
        pytest.param("a.png", "loop", id="cyclic output"),
        pytest.param("a.png", f"new/{OVERLONG_NAME}", id="overlong output"),
        pytest.param(OVERLONG_NAME, "out", id="overlong source"),
    ],
)
def test_invalid_path_raises_user_error(tmp_path, source, out):
    make_noisy_image(RED).save(tmp_path / "a.png")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    with pytest.raises(UserError):
        physpatch.attack("pgd", tmp_path / source, out=tmp_path / out, **TOY_OPTIONS)


def test_results_omit_long_absolute_path_of_unreadable_file(tmp_path):
    directory = tmp_path / "username" / ("deep" * 55)
    directory.mkdir(parents=True)
    make_noisy_image(RED).save(directory / "a.png")
    (directory / "b.png").write_text("not an image")
    result = physpatch.attack("pgd", directory, out=tmp_path / "out", **TOY_OPTIONS)
    assert len(result.unreadable) == 1
    assert "username" not in result.to_json()


def test_locked_preview_file_does_not_abort_optimization(optimize_toy, tmp_path, monkeypatch):
    original_replace = Path.replace

    def replace_unless_preview(source, destination):
        if destination.name == UNSCORED_PATCH_FILENAME:
            raise PermissionError("in use")
        return original_replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_unless_preview)
    assert optimize_toy(tmp_path, max_seconds=0.1).patch.exists()
