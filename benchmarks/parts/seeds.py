"""The standard cases under default options, with other seeds."""

from pathlib import Path
from statistics import fmean

import physpatch
from benchmarks.appearance import measure_similarity
from benchmarks.commands import optimize_case
from benchmarks.data import STANDARD_CASES
from benchmarks.evaluator import evaluate_patch
from benchmarks.tables import Table

SEEDS = 1, 2  # The part `patches` has seed 0.


def run_benchmark(output_directory: Path) -> list[Table]:
    table = Table("seeds", ["Case", *(f"Seed {seed}" for seed in SEEDS)])
    for name in STANDARD_CASES:
        table.add_row(name, *(measure_case(name, seed, output_directory) for seed in SEEDS))
    return [table]


def measure_case(name: str, seed: int, output_directory: Path) -> str:
    """Return the reference rate, the SSIM and the 5th percentile of its map, as a table cell."""
    case, run_directory = STANDARD_CASES[name], output_directory / f"{name} {seed}"
    optimize_case(case, run_directory, "--seed", seed)
    run = physpatch.load_run(run_directory)
    rate = fmean(evaluate_patch(case, run.patch, run_directory / "photos"))
    similarity = measure_similarity(run.patch, run.artwork)
    return f"{rate:.0%}, {similarity.ssim:.2f}, {similarity.ssim_p5:.2f}"
