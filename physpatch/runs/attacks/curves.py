"""The white-box attack success rate as a function of epsilon and of the step count."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from physpatch.attacks import registry
from physpatch.attacks.base import AttackBatch, AuxiliaryNetworks
from physpatch.attacks.config import IterativeConfig
from physpatch.attacks.diff_pgd import DiffPGDConfig
from physpatch.imaging.conversion import to_batch, to_image
from physpatch.io.datasets import DatasetItem
from physpatch.io.jobs import Job
from physpatch.runs.attacks.dataset import AttackDataset, get_attacked_indices
from physpatch.schemas.attacks import SuccessCurves
from physpatch.schemas.records import Rate

EPSILON_FRACTIONS = (1 / 16, 1 / 4, 1 / 2, 1)

# Each element is the number of steps until the first success, or None if the attack failed.
StepCounts = list[int | None]


def compute_success_curves(
    job: Job,
    dataset: AttackDataset,
    attack_name: str,
    config: IterativeConfig,
    networks: AuxiliaryNetworks,
) -> SuccessCurves:
    """Rerun the attack at each of `EPSILON_FRACTIONS` of its budgets.

    The reruns use early stopping, which is faster and lets one run give the success rate at
    every step count.
    """
    step_counts_by_image: list[StepCounts] = job.map_chunks(
        f"{attack_name} curves",
        partial(_sweep_epsilon, dataset, config, networks),
        dataset.items,
        dataset.get_batch_size(config.uses_prior),
        StepCounts,
    )
    epsilon_curve = []
    for index, fraction in enumerate(EPSILON_FRACTIONS):
        successes = [step_counts[index] is not None for step_counts in step_counts_by_image]
        epsilon_curve.append((fraction, Rate.from_outcomes(successes)))

    full_epsilon_counts = [step_counts[-1] for step_counts in step_counts_by_image]
    step_curve: list[tuple[float, Rate]] = []
    for max_steps in range(1, config.steps + 1):
        successes = [count is not None and count <= max_steps for count in full_epsilon_counts]
        step_curve.append((max_steps, Rate.from_outcomes(successes)))
    return SuccessCurves(budget=epsilon_curve, steps=step_curve)


def _sweep_epsilon(
    dataset: AttackDataset,
    config: IterativeConfig,
    networks: AuxiliaryNetworks,
    chunk_items: Sequence[DatasetItem],
) -> Iterator[StepCounts]:
    """Yield, for each attacked image, its step count at each of `EPSILON_FRACTIONS`."""
    items, batch, _ = dataset.read_chunk(chunk_items)
    if batch is None:
        return
    statuses = dataset.get_statuses(items, batch, batch.model.predict(batch.images))
    attacked_indices = get_attacked_indices(statuses)
    if not attacked_indices:
        return
    batch = batch[torch.tensor(attacked_indices, device=batch.images.device)]
    step_counts_by_fraction = [
        _count_steps_to_success(batch, _scale_config(config, fraction), networks)
        for fraction in EPSILON_FRACTIONS
    ]
    yield from map(list, zip(*step_counts_by_fraction, strict=True))


def _scale_config(config: IterativeConfig, fraction: float) -> IterativeConfig:
    """Return a copy of `config` that stops early and has `fraction` of each epsilon."""
    overrides: dict[str, Any] = {
        "budgets": {norm: fraction * epsilon for norm, epsilon in config.budgets.items()},
        "early_stop": True,
    }
    if isinstance(config, DiffPGDConfig):
        overrides["purify"] = False
    return config.model_copy(update=overrides)


def _count_steps_to_success(
    batch: AttackBatch, config: IterativeConfig, networks: AuxiliaryNetworks
) -> StepCounts:
    """Attack `batch`, and classify each image after the 8-bit conversion that saving applies."""
    output = registry.run_attack(batch, config, networks)
    saved_images = to_batch(map(to_image, output.adversarial.cpu())).to(batch.images.device)
    successes = batch.is_successful(saved_images).tolist()
    return [
        step_count if is_successful else None
        for step_count, is_successful in zip(output.step_counts.tolist(), successes, strict=True)
    ]
