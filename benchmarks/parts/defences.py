"""A non-adaptive and an adaptive patch against each input-preprocessing defence."""

from pathlib import Path

import physpatch
from benchmarks.appearance import measure_similarity
from benchmarks.commands import optimize_case
from benchmarks.data import STANDARD_CASES
from benchmarks.evaluator import PHOTO_COUNT
from benchmarks.reference_simulator import simulate_photos
from benchmarks.tables import Table

CASE = STANDARD_CASES["B"]
DEFENCE_NAMES = "jpeg", "lgs"
HEADER = ["Defence", "Non-adaptive patch", "Adaptive patch", "Its SSIM", "Clean accuracy"]


def run_benchmark(output_directory: Path) -> list[Table]:
    table = Table("defences", HEADER)
    for name in DEFENCE_NAMES:
        run_directory = output_directory / name
        optimize_case(CASE, run_directory, "--defence", name)
        run = physpatch.load_run(run_directory)
        ssim = measure_similarity(run.patch, run.artwork).ssim
        table.add_row(
            f"`{name}`",
            measure_defended_rate(run_directory / "previous.png", name),
            measure_defended_rate(run.patch, name),
            f"{ssim:.2f}",
            run.controls.accuracy.brief,
        )
    return [table]


def measure_defended_rate(patch_path: Path, defence_name: str) -> str:
    """Return the formatted success rate that `evaluate` gives on simulated photos of the patch."""
    photo_directory = patch_path.with_name(f"{patch_path.stem} photos")
    photos = simulate_photos(patch_path, CASE.test_photos, photo_directory, PHOTO_COUNT)
    paths = [photo.path for photo in photos]
    evaluation = physpatch.evaluate(
        paths, label=CASE.label, target=CASE.target, defence=defence_name
    )
    return evaluation.brief
