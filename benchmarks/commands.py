"""Running physpatch commands in a subprocess, with its CPU time and peak memory."""

import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

from filelock import FileLock

from benchmarks.data import Case, write_artwork


@dataclass(frozen=True)
class ResourceUsage:
    """Of a whole command, with its imports, model loading and scoring."""

    cpu_seconds: float
    peak_memory_gb: float


def run_command(*arguments: object, output_directory: Path) -> ResourceUsage:
    """Run `physpatch ARGUMENTS --out output_directory`, unless it has finished before."""
    usage_path = output_directory.with_name(f"{output_directory.name}-usage.json")
    with FileLock(usage_path.with_suffix(".lock")):  # Two parts may share a run.
        if not usage_path.exists():
            # On Linux, a child's peak memory includes its parent's, so the parent is a new process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                usage = executor.submit(_execute_command, arguments, output_directory).result()
            usage_path.write_text(json.dumps(astuple(usage)))
    return ResourceUsage(*json.loads(usage_path.read_text()))


def _execute_command(arguments: Sequence[object], output_directory: Path) -> ResourceUsage:
    executable = Path(sys.executable).with_name("physpatch")
    command = [executable, *map(str, arguments), "--out", output_directory]
    log_path = output_directory.with_name(f"{output_directory.name}.log")
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if exit_code := os.waitstatus_to_exitcode(status):
        raise RuntimeError(f"physpatch exited with code {exit_code}. See {log_path}.")
    return ResourceUsage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)


def optimize_case(case: Case, run_directory: Path, *options: object) -> ResourceUsage:
    """Run `physpatch optimize` on the training photos of `case`."""
    run_directory.parent.mkdir(exist_ok=True)
    artwork_path = write_artwork(case.artwork, run_directory.parent)
    arguments = [*case.training_photos, "--art", artwork_path, *options]
    if case.target is not None:
        arguments += ["--target", case.target]
    return run_command("optimize", *arguments, output_directory=run_directory)
