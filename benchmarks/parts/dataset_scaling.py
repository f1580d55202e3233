"""The time and the memory of the dataset commands, on ten times as many images."""

import shutil
from pathlib import Path

import torch

from benchmarks import sign_classifiers
from benchmarks.commands import run_command
from benchmarks.data import get_data_directory, write_artwork
from benchmarks.sign_classifiers import INPUT_PX, read_split, train_classifier
from benchmarks.tables import Table

SUBSET_INTERVAL = 10


def run_benchmark(output_directory: Path) -> list[Table]:
    data_directory = get_data_directory("gtsrb")
    full_dataset, small_dataset = data_directory / "train", output_directory / "small"
    paths = sorted(full_dataset.glob("*/*.jpg"))
    for path in paths[::SUBSET_INTERVAL]:
        (small_dataset / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, small_dataset / path.parent.name)
    weights_path = output_directory / "CNN.pt"
    if not weights_path.exists():
        network = train_classifier("CNN", *read_split(full_dataset), seed=0)
        torch.save(network.state_dict(), weights_path)

    model_options = [
        *("--model", f"{sign_classifiers.__file__}:create_cnn"),
        *("--weights", weights_path, "--input-size", INPUT_PX),
    ]
    arguments_by_command = {
        "score": ["score", write_artwork("chelsea", output_directory), "--on"],
        "optimize --universal": ["optimize", "--universal", "--max-seconds", 10],
        "harden": ["harden", "--validation", data_directory / "test", "--epochs", 2],
    }
    counts = len(paths[::SUBSET_INTERVAL]), len(paths)
    table = Table("dataset_scaling", ["Command", *(f"{count:,} images" for count in counts)])
    for command, arguments in arguments_by_command.items():
        usages = [
            run_command(
                *arguments,
                dataset,
                *model_options,
                output_directory=output_directory / f"{arguments[0]} {dataset.name}",
            )
            for dataset in (small_dataset, full_dataset)
        ]
        cells = (f"{usage.cpu_seconds:.0f} s, {usage.peak_memory_gb:.2f} GB" for usage in usages)
        table.add_row(f"`{command}`", *cells)
    return [table]
