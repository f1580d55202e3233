"""Creating a run with a universal patch: one patch for the images of a labelled dataset."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from physpatch.device import get_inference_batch_size
from physpatch.eot.backgrounds import Background, BackgroundInfo, BackgroundSet
from physpatch.eot.split import TEST_FRACTION
from physpatch.eot.visibility import require_visible_patch
from physpatch.errors import UserError, format_option
from physpatch.imaging.artwork import Artwork
from physpatch.imaging.hashing import MAX_DUPLICATE_DIFFERENCE
from physpatch.io.artwork import read_artwork
from physpatch.io.datasets import DatasetItem
from physpatch.io.fingerprints import compute_checksum
from physpatch.io.output_directory import OutputDirectory
from physpatch.models.manifest import build_model_manifest
from physpatch.objectives.base import Objective
from physpatch.objectives.predictions import create_objective_record
from physpatch.objectives.registry import create_objective
from physpatch.patch.batch_size import adapt_config_to_dataset
from physpatch.patch.methods import PatchMethod
from physpatch.patch.scheduling import run_job
from physpatch.progress import track_progress
from physpatch.reporting.notes import collect_run_notes
from physpatch.runs.create import create_run_record, lock_run_directory, make_portable_settings
from physpatch.runs.datasets.reader import (
    DUPLICATE,
    CleanPass,
    LabelledDataset,
    compute_image_checksum,
)
from physpatch.runs.datasets.scoring import DatasetScorer
from physpatch.runs.inputs import RunInputs
from physpatch.runs.model_records import make_model_references
from physpatch.runs.monitoring import CheckpointDriver
from physpatch.runs.options import PatchOptions
from physpatch.runs.save import save_images, save_results
from physpatch.schemas.runs import PATCH_FILENAME, DatasetRecord, Run

log = logging.getLogger(__name__)

MIN_IMAGE_COUNT = 6
MAX_IMAGE_COUNT = 6000  # The training split of this many has an image for almost every view.
NOT_SAMPLED = f"a random sample of {MAX_IMAGE_COUNT} suffices"


class IndexedImage(NamedTuple):
    """What the clean pass found out about a usable image, without its pixels."""

    item: DatasetItem
    info: BackgroundInfo
    checksum: str
    thumbnail: bytes


def validate_universal_options(options: PatchOptions) -> None:
    if options.max_size_mm:
        raise UserError(
            f"{format_option('universal', True)} has no size search.\nOmit "
            f"{format_option('max_size')}, and set the size with {format_option('scale')}."
        )


def create_universal_run(inputs: RunInputs, dataset: LabelledDataset, directory: Path) -> Run:
    """Optimise a patch on two thirds of `dataset`, score it on the rest, and save the run.

    Args:
        inputs: The run's inputs, which have no backgrounds.
    """
    model, settings = dataset.model, inputs.settings
    objective = create_objective(model, inputs.label, inputs.target)
    log.info("Objective: %s.", create_objective_record(objective, model.classes).summary)
    method = PatchMethod.from_settings(settings.search, model.device)
    method = replace(method, config=adapt_config_to_dataset(method.config))
    clean_pass = CleanPass(dataset, None if objective.target is None else int(objective.target))
    training_images, test_images = _split_images(_index_images(dataset, clean_pass))
    training_checksums = "".join(image.checksum for image in training_images)
    manifest = inputs.build_manifest() | build_model_manifest(model)
    manifest["photos"] = compute_checksum(dataset.compute_checksum(), training_checksums)
    output_directory = OutputDirectory(directory, manifest)

    eot = inputs.build_eot(model.device, _stream_backgrounds(dataset, training_images))
    require_visible_patch(eot, inputs.artwork, model.preprocessings)
    problem = method.create_problem(
        inputs.artwork, eot, model, objective, measure_on_print=bool(settings.judged_on_print)
    )
    config = method.create_config(model, settings.least_likeness)
    with lock_run_directory(output_directory):
        optimizer = method.create_optimizer(problem, config, None, inputs.make_generator("search"))
        result = run_job(CheckpointDriver(output_directory)(optimizer, "search", None))
        save_images(inputs, result.patch, directory)

        patch = read_artwork(directory / PATCH_FILENAME)
        scorer = _score_test_images(patch, inputs, dataset, objective, test_images)
        record = DatasetRecord(
            training_count=len(training_images),
            skipped=clean_pass.skipped,
            training_checksums=training_checksums,
        )
        score = scorer.compute_score(clean_pass, record, make_model_references(model, directory))
        run = create_run_record(
            inputs,
            result,
            patch,
            score,
            eot,
            folder=directory,
            settings=make_portable_settings(settings, model, directory),
            backgrounds=[],
        )
        notes = collect_run_notes(run, [*problem.model.notes, *clean_pass.notes])
        run = run.model_copy(update={"notes": notes})
        save_results(run, model.identities, scorer.examples)
    return run


def _index_images(dataset: LabelledDataset, clean_pass: CleanPass) -> list[IndexedImage]:
    """Return the usable images of a sample of `dataset`, with one of each group of duplicates."""
    if len(dataset.items) > MAX_IMAGE_COUNT:
        clean_pass.skipped[NOT_SAMPLED] = len(dataset.items) - MAX_IMAGE_COUNT
    images = [
        IndexedImage(
            item,
            background.info,
            compute_image_checksum(background),
            bytes.fromhex(background.thumbnail_hash),
        )
        for batch in clean_pass.iter_batches(dataset.items[:MAX_IMAGE_COUNT], "Reading the dataset")
        for item, background in batch
    ]
    # A converted copy of a training image must not be in the test split.
    thumbnails = np.array([np.frombuffer(image.thumbnail, np.uint8) for image in images])
    pairs = KDTree(thumbnails).query_pairs(MAX_DUPLICATE_DIFFERENCE, np.inf, output_type="ndarray")
    copy_indices = set(pairs[:, 1].tolist())
    if copy_indices:
        clean_pass.skipped[DUPLICATE] += len(copy_indices)
    images = [image for index, image in enumerate(images) if index not in copy_indices]
    if len(images) < MIN_IMAGE_COUNT:
        raise UserError(
            f"The dataset has {len(images)} usable images, and a universal patch needs "
            f"{MIN_IMAGE_COUNT}. {' '.join(clean_pass.notes)}\n"
            f"Add images, or omit {format_option('universal')} for photos of one object."
        )
    return images


def _split_images(images: Sequence[IndexedImage]) -> tuple[list[IndexedImage], list[IndexedImage]]:
    """Return the training and the test images. The split ignores file names and input order."""
    ordered_images = sorted(images, key=lambda image: image.checksum)
    test_count = round(TEST_FRACTION * len(images))
    return ordered_images[test_count:], ordered_images[:test_count]


def _stream_backgrounds(dataset: LabelledDataset, images: Sequence[IndexedImage]) -> BackgroundSet:
    def read_background(index: int) -> Background:
        item, info, _, _ = images[index]
        return Background(item.name, dataset.read_photo(item), label=info.label, box=info.box)

    infos = [image.info for image in images]
    return BackgroundSet(infos, read_background, range(len(images)), is_streamed=True)


def _score_test_images(
    patch: Artwork,
    inputs: RunInputs,
    dataset: LabelledDataset,
    objective: Objective[Any],
    images: Sequence[IndexedImage],
) -> DatasetScorer:
    model = dataset.model
    scorer = DatasetScorer(
        patch,
        inputs.artwork,
        model,
        objective,
        create_eot=lambda backgrounds: inputs.build_eot(model.device, backgrounds),
        generator=inputs.make_generator("score"),
        image_count=len(images),
    )
    backgrounds = _stream_backgrounds(dataset, images)
    batch_size = get_inference_batch_size(model.device)
    for start in track_progress(range(0, len(images), batch_size), "Scoring the test images"):
        indices = range(start, min(start + batch_size, len(images)))
        scorer.add_batch([backgrounds[index] for index in indices])
    return scorer
