"""The area that an independent attack needs on traffic signs, before and after `harden`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import physpatch
from benchmarks import sign_classifiers
from benchmarks.commands import run_command
from benchmarks.data import get_data_directory
from benchmarks.sign_attack import measure_area, measure_error_rate
from benchmarks.sign_classifiers import ARCHITECTURES, INPUT_PX, read_split, train_classifier
from benchmarks.tables import Table
from physpatch.config import DEFAULT_HARDENING
from physpatch.hardening.data import ImageSplit
from physpatch.hardening.training import TrainingPlan, train_network
from physpatch.io.datasets import find_images
from physpatch.runs.datasets.labels import resolve_labels

SEEDS = 0, 1, 2
OLD_PATCH_BATCHES = 250  # The old patches are optimised on this many batches of 32 images.
HEADER = ["Model", "Training patches", "Clean accuracy", "Area at 50%", "Ratio", "Command, s"]


def run_benchmark(output_directory: Path) -> list[Table]:
    data_directory = get_data_directory("gtsrb")
    training_split = read_split(data_directory / "train")
    test_split = read_split(data_directory / "test")
    table = Table("hardening", HEADER)
    for name, create_network in ARCHITECTURES.items():
        weights_path = output_directory / f"{name}.pt"
        if not weights_path.exists():
            torch.save(train_classifier(name, *training_split, seed=0).state_dict(), weights_path)
        original = load_network(name, torch.load(weights_path))
        original_area = measure_area(original, training_split, test_split, first_index=1)
        add_row = partial(add_network_row, table, name, training_split, test_split, original_area)
        add_row("None", original, area=original_area)

        for seed in SEEDS:
            directory = output_directory / f"{name} {seed}"
            usage = run_command(
                *("harden", data_directory / "train", "--validation", data_directory / "test"),
                *("--model", f"{sign_classifiers.__file__}:{create_network.__name__}"),
                *("--weights", weights_path, "--input-size", INPUT_PX, "--seed", seed),
                output_directory=directory,
            )
            hardened = load_network(name, load_file(directory / "model.safetensors"))
            add_row(f"`harden`, seed {seed}", hardened, seconds=f"{usage.cpu_seconds:.0f}")

        old_bank = optimize_old_patches(original, *training_split)
        for title, bank in ("Old patches only", old_bank), ("Random patches", None):
            checkpoint_path = output_directory / f"{name} {title}.pt"
            add_row(title, train_with_fixed_patches(original, bank, checkpoint_path))
    return [table]


def load_network(architecture: str, state_dict: dict[str, Tensor]) -> nn.Module:
    network = ARCHITECTURES[architecture]()
    network.load_state_dict(state_dict)
    return network.eval().to(memory_format=torch.channels_last)


def add_network_row(
    table: Table,
    architecture: str,
    training_split: Sequence[Tensor],
    test_split: Sequence[Tensor],
    original_area: float,
    title: str,
    network: nn.Module,
    area: float | None = None,
    seconds: str = "",
) -> None:
    area = area or measure_area(network, training_split, test_split, first_index=4)
    accuracy = 1 - measure_error_rate(network, *test_split)
    ratio = f"{area / original_area:.1f}"
    table.add_row(architecture, title, f"{accuracy:.1%}", f"{area:.1%}", ratio, seconds)


def optimize_old_patches(network: nn.Module, images: Tensor, labels: Tensor) -> dict[str, Any]:
    """Return the state of an adversary that has attacked only the original `network`."""
    torch.manual_seed(0)
    adversary = physpatch.PatchAdversary(network, reset_probability=0)
    for indices in torch.randint(len(images), (OLD_PATCH_BATCHES, 32)):
        adversary(images[indices], labels[indices])
    return adversary.state_dict()


def train_with_fixed_patches(
    network: nn.Module, bank: dict[str, Any] | None, checkpoint_path: Path
) -> nn.Module:
    """Run the training loop of `harden` with the patches of `bank`, or else with random ones."""

    def create_adversary(module: nn.Module) -> physpatch.PatchAdversary:
        adversary = physpatch.PatchAdversary(module, steps=0, reset_probability=not bank, seed=0)
        if bank:
            adversary.load_state_dict(bank)
        return adversary

    items = find_images(get_data_directory("gtsrb") / "train")
    model, mapping = resolve_labels(items, physpatch.load_model(network, input_size=INPUT_PX))
    split = ImageSplit.from_items(items, model, mapping, "Reading")
    plan = TrainingPlan.from_settings(DEFAULT_HARDENING, network, len(split), process_count=1)
    return train_network(network, split, plan, create_adversary, checkpoint_path)
