"""The width that `--max-size` finds for random targets."""

from dataclasses import replace
from pathlib import Path

import physpatch
from benchmarks.appearance import APPEARANCE_HEADER, format_appearance
from benchmarks.commands import ResourceUsage, optimize_case
from benchmarks.data import RANDOM_CASES
from benchmarks.evaluator import evaluate_control, evaluate_patch, format_rate
from benchmarks.figures import write_figure
from benchmarks.reference_simulator import OFFICE_PRINTER
from benchmarks.tables import Table

HEADER = [
    "Case",
    "Width, mm",
    "Reference",
    "Artwork control",
    "Reported",
    *APPEARANCE_HEADER,
    "Command, s",
]


def search_case_size(name: str, output_directory: Path) -> ResourceUsage:
    return optimize_case(RANDOM_CASES[name], output_directory / name, "--max-size", "160mm")


def run_benchmark(output_directory: Path) -> list[Table]:
    table = Table("size_search", HEADER)
    figure_paths = {}
    for name, case in RANDOM_CASES.items():
        usage = search_case_size(name, output_directory)
        run = physpatch.load_run(output_directory / name)
        config = replace(OFFICE_PRINTER, scale=run.settings.transforms.scale)
        photo_directory = output_directory / f"{name} photos"
        table.add_row(
            case.title,
            f"{run.settings.size_mm:g}",
            format_rate(evaluate_patch(case, run.patch, photo_directory / "patch", config)),
            format_rate(evaluate_control(case, run.artwork, photo_directory / "artwork", config)),
            run.brief,
            *format_appearance(run.patch, run.artwork, case.target),
            f"{usage.cpu_seconds:.0f}",
        )
        figure_paths[f"{name}, {run.settings.size_mm:g} mm"] = run.patch
    write_figure("sizes.jpg", figure_paths)
    return [table]
