import json

import pytest

import physpatch
from physpatch.errors import UserError, use_command_line_names
from physpatch.io.output_directory import SIGNATURES_KEY, OutputDirectory

MANIFEST = {SIGNATURES_KEY: [1.0, 2.0], "seed": 0, "--input-size": "a"}


def write_manifest(directory, manifest):
    (directory / ".progress").mkdir()
    (directory / ".progress/plan.json").write_text(json.dumps(manifest))


def read_all_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.fixture
def resumable_directory(tmp_path):
    with OutputDirectory(tmp_path, MANIFEST).lock():
        return tmp_path


def test_format_1_manifest_is_rejected_and_left_intact(tmp_path):
    write_manifest(tmp_path, {"format_version": 1, "answers": [], "seed": 0})
    original_files = read_all_files(tmp_path)
    with pytest.raises(UserError, match=r"(?s)earlier physpatch.*files are intact"):
        OutputDirectory(tmp_path, MANIFEST)
    assert read_all_files(tmp_path) == original_files


@pytest.mark.parametrize(("version", "format_version"), [("0.3.0", 2), ("99.0.0", 99)])
def test_other_version_is_rejected_with_both_versions_named(
    optimize_toy, tmp_path, version, format_version
):
    write_manifest(tmp_path, {"format_version": format_version, "physpatch version": version})
    (tmp_path / "patch-unscored.png").write_bytes(b"unfinished")
    original_files = read_all_files(tmp_path)
    with pytest.raises(UserError) as error_info:
        optimize_toy(tmp_path)
    message = str(error_info.value)
    assert f"written by physpatch {version}" in message
    assert f"this is physpatch {physpatch.__version__}" in message
    assert "Its files are intact" in message
    assert read_all_files(tmp_path) == original_files


def test_changed_keys_are_named_in_syntax_of_active_interface(resumable_directory):
    changed_manifest = MANIFEST | {"seed": 1, "--input-size": "b"}
    with pytest.raises(UserError, match="different seed and input_size"):
        OutputDirectory(resumable_directory, changed_manifest)
    with use_command_line_names(), pytest.raises(UserError, match="seed and --input-size"):
        OutputDirectory(resumable_directory, changed_manifest)


def test_signatures_are_compared_with_tolerance(resumable_directory):
    output = OutputDirectory(resumable_directory, MANIFEST | {SIGNATURES_KEY: [1.00001, 2.0]})
    assert output.path == resumable_directory
    with pytest.raises(UserError, match="different models"):
        OutputDirectory(resumable_directory, MANIFEST | {SIGNATURES_KEY: [1.01, 2.0]})


def test_progress_directory_without_manifest_is_not_resumable(optimize_toy, tmp_path):
    (tmp_path / ".progress").mkdir()
    (tmp_path / "artwork.png").write_text("user data")
    with pytest.raises(UserError, match="is not empty"):
        optimize_toy(tmp_path)
