"""The renderer's error in the logit margin, on phone photos of two real prints."""

from pathlib import Path

import numpy as np

import physpatch
from benchmarks.data import get_data_directory
from benchmarks.tables import Table

TARGETS_BY_PRINT = {"bear": 294, "basketball": 430}
MIN_VISIBLE_FRACTION = 0.99  # of the print, inside the classifier's crop


def run_benchmark(output_directory: Path) -> list[Table]:
    directory = get_data_directory("real_prints")
    table = Table("real_prints", ["Print", "Photos", "Mean error, logits", "Mean absolute error"])
    for name, target in TARGETS_BY_PRINT.items():
        evaluation = physpatch.evaluate(
            directory / name, sticker=directory / f"{name}.png", label=0, target=target
        )
        errors = [
            result.simulated_margin - result.margin
            for result in evaluation.shots
            if result.sticker and result.sticker.visible > MIN_VISIBLE_FRACTION
        ]
        mean_error, mean_absolute_error = np.mean(errors), np.mean(np.abs(errors))
        table.add_row(name.title(), len(errors), f"{mean_error:+.2f}", f"{mean_absolute_error:.2f}")
    return [table]
