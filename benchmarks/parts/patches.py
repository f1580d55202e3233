"""The standard cases under default options, on the office printer."""

from pathlib import Path

import physpatch
from benchmarks.appearance import APPEARANCE_HEADER, format_appearance
from benchmarks.commands import optimize_case
from benchmarks.data import STANDARD_CASES
from benchmarks.evaluator import (
    evaluate_control,
    evaluate_patch,
    format_rate,
)
from benchmarks.figures import write_figure
from benchmarks.tables import Table

HEADER = [
    "Case",
    "Reference",
    "Artwork control",
    "Reported",
    *APPEARANCE_HEADER,
    "Command, s",
    "GB",
]


def run_benchmark(output_directory: Path) -> list[Table]:
    # A child's peak memory starts at its parent's, so the commands run before any model loads here.
    usages = {
        name: optimize_case(case, output_directory / name) for name, case in STANDARD_CASES.items()
    }
    table = Table("patches", HEADER)
    figure_paths = {}
    for name, case in STANDARD_CASES.items():
        run = physpatch.load_run(output_directory / name)
        photo_directory = output_directory / f"{name} photos"
        table.add_row(
            case.title,
            format_rate(evaluate_patch(case, run.patch, photo_directory / "patch")),
            format_rate(evaluate_control(case, run.artwork, photo_directory / "artwork")),
            run.brief,
            *format_appearance(run.patch, run.artwork, case.target),
            f"{usages[name].cpu_seconds:.0f}",
            f"{usages[name].peak_memory_gb:.1f}",
        )
        figure_paths |= {"Artwork": run.artwork, f"Case {name}": run.patch}
    write_figure("cases.jpg", figure_paths)
    return [table]
