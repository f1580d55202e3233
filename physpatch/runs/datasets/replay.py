"""Scoring any image, or a universal run's patch, on a dataset that it was not optimised on."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from physpatch.config import TransformRanges
from physpatch.eot.backgrounds import Background
from physpatch.eot.pipeline import EOTPipeline
from physpatch.eot.visibility import require_visible_patch
from physpatch.imaging.artwork import Artwork
from physpatch.objectives.registry import create_objective
from physpatch.reporting.notes import (
    MIN_USEFUL_RATE,
    STALE_PATCH_NOTE,
    collect_score_notes,
    describe_digital_ranges,
)
from physpatch.rng import make_generator
from physpatch.runs.datasets.reader import CHECKSUM_LENGTH, CleanPass, LabelledDataset
from physpatch.runs.datasets.scoring import DatasetScorer
from physpatch.runs.model_records import make_model_references
from physpatch.schemas.runs import DatasetRecord, Run, ScoreResult

SHUFFLED_WIDTH_PX = 32  # Finer noise would be averaged to a plain colour.


def shuffle_pixels(patch: Artwork) -> Artwork:
    """Return a control with the patch's shape and colours, but none of its pattern."""
    small_patch = patch.resize_to_width(min(patch.size[1], SHUFFLED_WIDTH_PX))
    pixels = small_patch.colors.flatten(2)
    order = torch.randperm(pixels.shape[2], generator=make_generator("shuffled control"))
    return replace(small_patch, colors=pixels[..., order].view(small_patch.colors.shape))


def replay_patch(
    patch: Artwork,
    control: Artwork,
    dataset: LabelledDataset,
    ranges: TransformRanges,
    create_eot: Callable[[Sequence[Background]], EOTPipeline],
    *,
    label: str | int | None,
    target: str | int | None,
    directory: Path,
    seed: int,
    run: Run | None = None,
    is_original_model: bool = False,
) -> tuple[ScoreResult, DatasetScorer]:
    """Return the score of `patch` from one pass over `dataset`, and the scorer that computed it.

    Args:
        ranges: Those of the pipelines that `create_eot` returns.
        directory: The directory that the recorded model paths are relative to.
        run: The universal run of `patch`, whose training images are skipped.
    """
    model = dataset.model
    objective = create_objective(model, label, target)
    training_checksums = run.dataset.training_checksums if run and run.dataset else None
    clean_pass = CleanPass(
        dataset,
        None if objective.target is None else int(objective.target),
        set(textwrap.wrap(training_checksums or "", CHECKSUM_LENGTH)),
    )
    scorer = DatasetScorer(
        patch,
        control,
        model,
        objective,
        create_eot=create_eot,
        generator=make_generator(seed, "score"),
        image_count=len(dataset.items),
    )
    for batch in clean_pass.iter_batches(dataset.items, "Scoring"):
        backgrounds = [image.background for image in batch]
        if not scorer.examples:
            require_visible_patch(create_eot(backgrounds), patch, model.preprocessings)
        scorer.add_batch(backgrounds)

    record = DatasetRecord(training_count=0, skipped=clean_pass.skipped)
    score = scorer.compute_score(clean_pass, record, make_model_references(model, directory))
    result = ScoreResult(
        **dict(score),
        own=run.rate if run else None,
        is_own_model=is_original_model,
        photos=[],
        transforms=ranges,
    )
    notes = [*collect_score_notes(result), *describe_digital_ranges(ranges)]
    if not is_original_model and result.success_rate < MIN_USEFUL_RATE:
        notes.append(STALE_PATCH_NOTE)
    return result.model_copy(update={"notes": [*notes, *clean_pass.notes]}), scorer
