"""Robust accuracy of an adversarially trained CIFAR-10 model under MPA and its baselines."""

import os
from pathlib import Path

import physpatch
from benchmarks.data import get_data_directory
from benchmarks.tables import Table

# The single-norm attacks have MPA's default budgets and step count.
ATTACKS = {
    "PGD, linf": ("pgd", {"eps": "2/255", "steps": 20}),
    "PGD, l2": ("pgd", {"norm": "l2", "eps": 0.25, "steps": 20}),
    "PGD, l1": ("pgd", {"norm": "l1", "eps": 4, "steps": 20}),
    "Worst of the three": ("worst", {}),
    "MSD": ("msd", {}),
    "MPA": ("mpa", {}),
    "MPA, 17 inner steps": ("mpa", {"preset": "paper"}),
}
HEADER = ["Attack", "Robust accuracy", "Mean linf", "Mean l2", "Mean l1", "ms for each image"]


def run_benchmark(output_directory: Path) -> list[Table]:
    dataset = get_data_directory("cifar10/images")
    model = physpatch.load_model(os.environ["ROBUST_MODEL"], input_size=32)
    table = Table("mpa", HEADER)
    for name, (method, options) in ATTACKS.items():
        directory = output_directory / name
        result = physpatch.attack(method, dataset, out=directory, model=model, **options)
        distortion = result.outputs["adversarial"].distortion
        table.add_row(
            name,
            result.robust_accuracy.brief,
            f"{255 * distortion['linf']:.1f}/255",
            f"{distortion['l2']:.2f}",
            f"{distortion['l1']:.1f}",
            f"{1000 * result.seconds_per_image:.0f}",
        )
    table.summary = f"The clean accuracy is {result.clean_accuracy.brief}."
    return [table]
