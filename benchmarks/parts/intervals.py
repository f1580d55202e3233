"""Coverage of the reported interval, on held-out photos and the reference simulator."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import physpatch
from benchmarks.commands import run_command
from benchmarks.data import get_data_directory, list_scene_photos, write_artwork
from benchmarks.evaluator import RESNET18, evaluate_photos
from benchmarks.reference_simulator import OFFICE_PRINTER, simulate_photos
from benchmarks.tables import Table

TARGET = 187  # Yorkshire terrier
TRAINING_PHOTO_COUNT = 4
SIMULATED_PHOTO_COUNT = 60
COVERAGE_TOLERANCE = 0.05
# A small patch with an SSIM constraint keeps the success rate from saturating.
SCALE = 0.13, 0.19
MIN_SSIM = 0.72


def run_benchmark(output_directory: Path) -> list[Table]:
    table = Table("intervals", ["Scene", "Reported", "Reference"])
    interval_widths = []
    covered_count = 0
    for scene in sorted(directory.name for directory in get_data_directory("scenes").iterdir()):
        reference_rate = measure_reference_rate(scene, output_directory / scene)
        run = physpatch.load_run(output_directory / scene)
        low, high = run.interval
        is_covered = low - COVERAGE_TOLERANCE <= reference_rate <= high + COVERAGE_TOLERANCE
        interval_widths.append(high - low)
        covered_count += is_covered
        remark = "" if is_covered else ", outside"
        table.add_row(scene.replace("_", " "), run.brief, f"{reference_rate:.0%}{remark}")
    table.summary = (
        f"The reference rate is within {100 * COVERAGE_TOLERANCE:.0f} points of the interval in "
        f"{covered_count} of {len(table.rows)} runs. The median interval is "
        f"{100 * median(interval_widths):.0f} points wide."
    )
    return [table]


def measure_reference_rate(scene: str, run_directory: Path) -> float:
    """Optimise on the scene's first photos, and return the success rate on the remaining ones."""
    photos = list_scene_photos(scene)
    options = ["--art", write_artwork("chelsea", run_directory.parent), "--target", TARGET]
    options += ["--model", RESNET18, "--scale", *SCALE, "--likeness", MIN_SSIM]
    training_photos = photos[:TRAINING_PHOTO_COUNT]
    run_command("optimize", *training_photos, *options, output_directory=run_directory)
    run = physpatch.load_run(run_directory)
    simulated_photos = simulate_photos(
        run.patch,
        photos[TRAINING_PHOTO_COUNT:],
        run_directory / "photos",
        SIMULATED_PHOTO_COUNT,
        replace(OFFICE_PRINTER, scale=SCALE),
    )
    return fmean(evaluate_photos(simulated_photos, run.aim.label.index, TARGET, RESNET18))
