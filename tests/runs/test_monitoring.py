"""Progress lines, checkpoints, and resuming after an interrupt, a full disk or a signal."""

import errno
import json
import logging
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock
from PIL import Image

import physpatch
from physpatch import UserError
from physpatch.patch.base import BaseOptimizer
from physpatch.runs import monitoring
from tests.support.coarse_runs import use_coarse_runs
from tests.support.toy import TOY_MODEL

POLL_INTERVAL_S = 0.01


@pytest.fixture(scope="module", autouse=True)
def coarse_runs():
    with use_coarse_runs():
        yield


@pytest.fixture(scope="module")
def uninterrupted_run(optimize_toy, tmp_path_factory):
    return optimize_toy(tmp_path_factory.mktemp("run"))


def interrupt_optimization(optimize_toy, output_directory, step_count, **options):
    """Start a run, and raise `KeyboardInterrupt` in it after `step_count` steps."""
    original_step = BaseOptimizer.step

    def step_and_interrupt(optimizer):
        original_step(optimizer)
        if optimizer.step_count == step_count:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(BaseOptimizer, "step", step_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            optimize_toy(output_directory, **options)


def list_filenames(directory):
    return sorted(entry.name for entry in directory.iterdir())


def send_signal_when_file_exists(command, signal_number, file):
    """Start `command`, send it `signal_number` once `file` exists, and return its stderr."""
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        # A test runner in the background ignores SIGINT, and the child would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not file.exists():
            time.sleep(POLL_INTERVAL_S)
        process.send_signal(signal_number)
        return process.stderr.read()


def test_interrupted_run_saves_preview_and_resumes_to_identical_patch(
    optimize_toy, uninterrupted_run, tmp_path
):
    interrupt_optimization(optimize_toy, tmp_path, 14)
    assert list_filenames(tmp_path) == [".progress", "patch-unscored.png"]
    red, green, _, _ = Image.open(tmp_path / "patch-unscored.png").resize((1, 1)).getpixel((0, 0))
    assert green > red + 10
    with pytest.raises(UserError, match="unfinished"):
        physpatch.load_run(tmp_path)
    with pytest.raises(UserError, match="different objective"):
        optimize_toy(tmp_path, target="blue")

    run = optimize_toy(tmp_path, max_seconds=1e4)
    assert run.steps == uninterrupted_run.steps
    assert run.patch.read_bytes() == uninterrupted_run.patch.read_bytes()
    assert list_filenames(tmp_path) == list_filenames(uninterrupted_run.folder)
    with pytest.raises(UserError, match="is not empty"):
        optimize_toy(tmp_path)


def test_progress_line_shows_stage_width_and_target_rate(
    optimize_toy, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(monitoring, "LOG_INTERVAL_S", 0)
    monkeypatch.setattr(logging.getLogger("physpatch"), "propagate", True)
    with caplog.at_level(logging.INFO, "physpatch"):
        interrupt_optimization(optimize_toy, tmp_path, 3, prior="none", max_size="120mm")
    assert re.search(r"Attack at 80 mm: \d+% success \(target 95%\), about .* left", caplog.text)


def test_demo_resumes_interrupted_directory_and_skips_unrelated_one(
    optimize_toy, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("physpatch.api.demo.optimize", lambda *_, out, **__: out)
    Path("physpatch-demo").mkdir()
    interrupt_optimization(optimize_toy, "physpatch-demo-2", 1, prior="none")
    assert physpatch.demo() == Path("physpatch-demo-2")


def test_locked_directory_is_rejected_and_unmodified(optimize_toy, tmp_path):
    interrupt_optimization(optimize_toy, tmp_path, 5, prior="none")
    preview = (tmp_path / "patch-unscored.png").read_bytes()
    with FileLock(tmp_path / ".progress/lock"), pytest.raises(UserError, match="Another physpatch"):
        optimize_toy(tmp_path, prior="none")
    assert (tmp_path / "patch-unscored.png").read_bytes() == preview


def test_full_disk_preserves_checkpoint_and_leaves_no_partial_file(
    optimize_toy, uninterrupted_run, tmp_path, monkeypatch
):
    original_write_bytes = Path.write_bytes

    def write_bytes_until_disk_is_full(file, content):
        if content.startswith(b"%PDF"):
            original_write_bytes(file, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_write_bytes(file, content)

    with monkeypatch.context() as disk_patch:
        disk_patch.setattr(Path, "write_bytes", write_bytes_until_disk_is_full)
        with pytest.raises(UserError, match="No space left"):
            optimize_toy(tmp_path)
    for pattern in "*.pdf", "*.part", "run.json":
        assert not list(tmp_path.glob(pattern))

    monkeypatch.setattr(BaseOptimizer, "step", lambda _: pytest.fail("A step was repeated."))
    run = optimize_toy(tmp_path)
    assert run.patch.read_bytes() == uninterrupted_run.patch.read_bytes()
    assert run.success_rate == uninterrupted_run.success_rate


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_command_resumes_after_sigint_and_sigkill(toy_inputs, run_cli, tmp_path):
    directory = tmp_path / "run"
    arguments = ["optimize", toy_inputs.photos, "--json", "--art", toy_inputs.art]
    arguments += ["--model", TOY_MODEL, "--input-size", "32", "--target", "1"]
    arguments += ["--method", "advpatch", "--out", directory]
    command = [Path(sys.executable).with_name("physpatch"), *arguments]
    triggers = {signal.SIGINT: ".progress/plan.json", signal.SIGKILL: "patch.png"}
    for signal_number, filename in triggers.items():
        stderr = send_signal_when_file_exists(command, signal_number, directory / filename)
        assert "Traceback" not in stderr
        assert (directory / filename).exists()
        assert not (directory / "run.json").exists()
    printed_run = json.loads(run_cli(*arguments).stdout)
    assert printed_run["success_rate"] == physpatch.load_run(directory).success_rate > 0.5
