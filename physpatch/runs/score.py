"""Scoring a stored run's patch again, against any model and on any photos."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from physpatch.eot.backgrounds import Background, compute_stored_short_side
from physpatch.eot.visibility import require_visible_patch
from physpatch.errors import UserError
from physpatch.evaluation.markers import ObjectPhotos
from physpatch.evaluation.measurement import load_run_profile
from physpatch.imaging.artwork import Artwork
from physpatch.io.annotations import AnnotationIndex
from physpatch.io.artwork import read_artwork
from physpatch.io.sources import ImageSource
from physpatch.models.base import CHECK_PHOTO_COUNT
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import Objective
from physpatch.patch.problem import prepare_model_gradients
from physpatch.patch.scoring import PatchScorer
from physpatch.reporting.notes import (
    NO_BOXES_NOTE,
    STALE_PATCH_NOTE,
    collect_score_notes,
    describe_markers,
)
from physpatch.runs.inputs import RunInputs
from physpatch.runs.load import load_backgrounds, resolve_run_classes
from physpatch.runs.model_records import make_model_references
from physpatch.runs.object_boxes import estimate_missing_boxes, find_missing_boxes
from physpatch.schemas.runs import Run, ScoreResult


def score_run(
    run: Run,
    model: Ensemble,
    *,
    is_original_model: bool,
    directory: Path,
    sources: Sequence[ImageSource] | None = None,
    annotations: AnnotationIndex | None = None,
    label: str | int | None = None,
    target: str | int | None = None,
    view_count: int | None = None,
) -> tuple[ScoreResult, PatchScorer]:
    """Return the simulated score of the run's patch, and the scorer that computed it.

    Args:
        is_original_model: Whether the patch was optimised for `model`.
        directory: The directory that the recorded model paths are relative to.
        sources: Photos to score on. The default is the run's stored photos.
        annotations: The object's boxes in `sources`.
        label: The true class. The default is the run's.
        target: The target class. The default is the run's.
        view_count: The number of EOT views. The default is `PatchScorer`'s.
    """
    patch = read_artwork(run.patch)
    artwork = read_artwork(run.artwork)
    input_notes = [] if is_original_model else [STALE_PATCH_NOTE]
    if sources:
        backgrounds, marker_notes = _read_backgrounds(sources, annotations, run, patch, model)
        input_notes += marker_notes
    else:
        backgrounds = load_backgrounds(run)
    label, target = resolve_run_classes(run, model.classes, label, target)
    inputs = RunInputs(
        artwork, backgrounds, load_run_profile(run), run.settings, label, target, round=run.round
    )

    clean_predictions = inputs.predict_clean_photos(model)
    first_photos = [background.photo for background in backgrounds[:CHECK_PHOTO_COUNT]]
    model.validate_outputs(model.preprocess(first_photos))
    inputs = replace(inputs, backgrounds=clean_predictions.backgrounds)
    try:
        inputs = _fill_missing_boxes(inputs, model, clean_predictions.objective)
    except UserError:  # The model failed the gradient check, but scoring needs no gradient.
        input_notes.append(NO_BOXES_NOTE)

    eot = inputs.build_eot(model.device)
    require_visible_patch(eot, artwork, model.preprocessings)
    scorer = PatchScorer(
        patch,
        eot,
        model,
        clean_predictions.objective,
        inputs.make_generator("score"),
        view_count,
        is_optimized=not sources,
    )
    score = scorer.compute_score(artwork, make_model_references(model, directory))
    notes = [*collect_score_notes(score), *input_notes, *clean_predictions.notes]
    result = ScoreResult(
        **dict(score.model_copy(update={"notes": notes})),
        own=run.rate,
        is_own_model=is_original_model,
        photos=[background.name for background in inputs.backgrounds],
    )
    return result, scorer


def _read_backgrounds(
    sources: Sequence[ImageSource],
    annotations: AnnotationIndex | None,
    run: Run,
    patch: Artwork,
    model: Ensemble,
) -> tuple[list[Background], list[str]]:
    """Return the photos with `patch` placed over any markers, and the notes on those markers."""
    width_mm = run.settings.size_mm
    short_side_px = compute_stored_short_side(model.preprocessings)
    photos = ObjectPhotos.from_sources(sources, short_side_px, annotations)
    backgrounds = photos.place_patch(patch.alpha_image, width_mm, run.settings.wrap_mm)
    return backgrounds, describe_markers(len(photos.markers), width_mm, photos.unmarked_names)


def _fill_missing_boxes(inputs: RunInputs, model: Ensemble, objective: Objective[Any]) -> RunInputs:
    """Return `inputs` with estimated boxes. The gradient is checked only if a box is missing."""
    if not find_missing_boxes(inputs.backgrounds, model):
        return inputs
    model = prepare_model_gradients(inputs.artwork, inputs.build_eot(model.device), model)
    return replace(inputs, backgrounds=estimate_missing_boxes(inputs.backgrounds, model, objective))
