"""Creating a run: validate its inputs, optimise the patch, then score and save it."""

import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from physpatch.config import VERSION
from physpatch.eot.backgrounds import Background
from physpatch.eot.pipeline import EOTPipeline
from physpatch.eot.visibility import compute_object_size, require_visible_patch
from physpatch.imaging.artwork import Artwork
from physpatch.io.artwork import read_artwork
from physpatch.io.files import require_empty_directory
from physpatch.io.model_paths import to_portable_path
from physpatch.io.output_directory import OutputDirectory
from physpatch.losses.perceptual import MeanPerceptualDistance
from physpatch.models.ensemble import Ensemble
from physpatch.models.manifest import build_model_manifest
from physpatch.objectives.registry import create_objective
from physpatch.patch.base import OptimizationResult, Steps
from physpatch.patch.methods import PatchMethod
from physpatch.patch.problem import prepare_model_gradients
from physpatch.patch.scheduling import run_job
from physpatch.patch.scoring import PatchScorer
from physpatch.patch.size_search import Trial
from physpatch.reporting.notes import collect_run_notes
from physpatch.runs.clean_predictions import CleanPredictions, mark_mirrorable_photos
from physpatch.runs.inputs import RunInputs
from physpatch.runs.model_records import get_model_settings, make_model_references
from physpatch.runs.monitoring import CheckpointDriver
from physpatch.runs.object_boxes import estimate_missing_boxes
from physpatch.runs.optimization import OptimizationRunner, OptimizerDriver, PatchOutcome
from physpatch.runs.save import save_images, save_results
from physpatch.schemas.records import Prediction, Rate
from physpatch.schemas.runs import (
    PATCH_FILENAME,
    RUN_FILENAME,
    UNSCORED_PATCH_FILENAME,
    BackgroundRecord,
    Run,
    RunSettings,
    SimulatedScore,
    StopReason,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    """A run whose inputs are validated and whose networks are loaded. No file is written yet.

    Attributes:
        inputs: The inputs with only the usable photos, their boxes and the test split.
        model: The result of `prepare_gradients`.
        notes: Warnings about the inputs and the clean predictions.
    """

    inputs: RunInputs
    model: Ensemble
    method: PatchMethod
    clean_predictions: CleanPredictions
    notes: list[str]

    def optimize_patch(self, run_optimizer: OptimizerDriver) -> Steps[PatchOutcome]:
        objective = self.clean_predictions.objective
        runner = OptimizationRunner(self.method, self.model, objective, run_optimizer)
        return runner.optimize_patch(self.inputs)


@dataclass(frozen=True)
class ScoredPatch:
    """A patch with everything that its run directory needs.

    Attributes:
        inputs: The run's inputs at the final width.
        run: The record, without the sweeps and the paths that `save_scored_patch` adds.
    """

    patch: Artwork
    inputs: RunInputs
    model: Ensemble
    run: Run
    scorer: PatchScorer


def create_run(inputs: RunInputs, model: Ensemble, directory: Path) -> Run:
    """Optimise, score and save a patch in `directory`, resuming from its checkpoints."""
    output_directory = open_run_directory(inputs, model, directory)
    return run_job(execute_run(prepare_run(inputs, model), output_directory))


def validate_run_inputs(inputs: RunInputs, model: Ensemble) -> None:
    """Run the checks that need no weights."""
    require_visible_patch(inputs.build_eot(model.device), inputs.artwork, model.preprocessings)
    _validate_classes(inputs, model)


def open_run_directory(inputs: RunInputs, model: Ensemble, directory: Path) -> OutputDirectory:
    """Validate `inputs`, and that any checkpoint in `directory` was made from them."""
    validate_run_inputs(inputs, model)  # This is quicker than the manifest, which loads weights.
    return OutputDirectory(directory, inputs.build_manifest() | build_model_manifest(model))


def prepare_run(
    inputs: RunInputs, model: Ensemble, method: PatchMethod | None = None
) -> PreparedRun:
    """Classify the clean photos, load the networks, check the gradient and locate the object.

    Args:
        method: A method whose networks are already loaded. By default it is loaded here.
    """
    clean_predictions = mark_mirrorable_photos(inputs.predict_clean_photos(model), model)
    notes = [*inputs.notes, *clean_predictions.notes]
    log.info("\n".join([f"Objective: {clean_predictions.objective_record.summary}.", *notes]))
    method = method or PatchMethod.from_settings(inputs.settings.search, model.device)
    if not inputs.policy.limit_worst_region:
        method = replace(method, create_distance=MeanPerceptualDistance)

    inputs = inputs.apply_clean_predictions(clean_predictions)
    model = prepare_model_gradients(inputs.artwork, inputs.build_training_eot(model.device), model)
    backgrounds = estimate_missing_boxes(inputs.backgrounds, model, clean_predictions.objective)
    inputs = replace(inputs, backgrounds=backgrounds)
    return PreparedRun(inputs, model, method, clean_predictions, notes)


def execute_run(
    prepared: PreparedRun, output_directory: OutputDirectory, job_name: str | None = None
) -> Steps[Run]:
    """Optimise the patch under the directory's lock, and write the run's files.

    Args:
        job_name: The prefix of the progress lines, if other runs are optimised together with it.
    """
    directory = output_directory.path
    with lock_run_directory(output_directory):
        outcome = yield from prepared.optimize_patch(CheckpointDriver(output_directory, job_name))
        save_images(outcome.inputs, outcome.result.patch, directory)
        scored_patch = score_patch(prepared, outcome, read_artwork(directory / PATCH_FILENAME))
        return save_scored_patch(scored_patch, directory)


@contextmanager
def lock_run_directory(output_directory: OutputDirectory) -> Iterator[None]:
    """Lock an unfinished run's directory, and remove its checkpoints once the run is saved."""
    with output_directory.lock():
        # Another process may have finished this run since it was prepared.
        if (output_directory.path / RUN_FILENAME).exists():
            require_empty_directory(output_directory.path)
        yield
    with suppress(OSError):  # An image viewer may have locked the preview.
        (output_directory.path / UNSCORED_PATCH_FILENAME).unlink()
    shutil.rmtree(output_directory.progress_directory, ignore_errors=True)


def save_scored_patch(scored_patch: ScoredPatch, directory: Path) -> Run:
    """Complete the record and write the results. `save_images` must have been called."""
    run, model, scorer = scored_patch.run, scored_patch.model, scored_patch.scorer
    run = run.model_copy(
        update={
            "folder": directory,
            "models": make_model_references(model, directory),
            "settings": make_portable_settings(run.settings, model, directory),
            "sweeps": scorer.compute_sweeps(),
        }
    )
    save_results(run, model.identities, scorer.render_examples(), scorer.backgrounds)
    return run


def _validate_classes(inputs: RunInputs, model: Ensemble) -> None:
    """Raise `UserError` if the label or the target is not a class, or if they are equal."""
    if inputs.label is not None:
        create_objective(model, inputs.label, inputs.target)
    elif inputs.target is not None:
        model.classes.find_index(inputs.target)


def score_patch(prepared: PreparedRun, outcome: PatchOutcome, patch: Artwork) -> ScoredPatch:
    """Score `patch`, which is the outcome's patch as its PNG file stores it."""
    log.info("Scoring the saved patch on new EOT views.")
    inputs, result, model = outcome.inputs, outcome.result, prepared.model
    directory = Path()
    clean_predictions = prepared.clean_predictions
    artwork, previous_patch = inputs.artwork, inputs.previous_patch
    eot = inputs.build_eot(model.device)
    generator = inputs.make_generator("score")
    scorer = PatchScorer(patch, eot, model, clean_predictions.objective, generator)
    score = scorer.compute_score(artwork, make_model_references(model, directory), previous_patch)

    restarts = outcome.trials if inputs.policy.restart_count else []
    has_size_search = bool(inputs.settings.max_size_mm)
    run = create_run_record(
        inputs,
        result,
        patch,
        score,
        eot,
        folder=directory,
        previous_likeness=inputs.measure_similarity(previous_patch) if previous_patch else None,
        settings=inputs.settings,
        backgrounds=_make_background_records(inputs.backgrounds, clean_predictions.predictions),
        critical_widths_mm=[_serialize_critical_widths(trial) for trial in restarts] or None,
        is_attack_effective=scorer.is_attack_effective(artwork) if restarts else None,
        artwork_by_scale=scorer.compute_scale_sweep(artwork) if has_size_search else None,
    )
    notes = collect_run_notes(run, [*model.notes, *prepared.notes])
    return ScoredPatch(patch, inputs, model, run.model_copy(update={"notes": notes}), scorer)


def create_run_record(
    inputs: RunInputs,
    result: OptimizationResult,
    patch: Artwork,
    score: SimulatedScore,
    eot: EOTPipeline,
    **fields: Any,
) -> Run:
    """Return the record of the saved `patch`. `fields` are those that depend on the kind of run."""
    return Run(
        **dict(score),
        **fields,
        physpatch_version=VERSION,
        round=inputs.round,
        goal_reached=score.success_rate >= inputs.settings.search.success,
        likeness=inputs.measure_similarity(patch),
        object_size=compute_object_size(eot) if score.aim.hides else None,
        device=eot.device.type,
        sweeps={},
        steps=result.step_count,
        seconds=round(result.total_seconds, 2),
        stopped=_resolve_stop_reason(result, score.rate, inputs.settings),
        history=result.history,
    )


def _resolve_stop_reason(
    result: OptimizationResult, rate: Rate, settings: RunSettings
) -> StopReason:
    """Return the optimiser's reason, unless the score shows that it converged below the target."""
    stop_reason = result.stop_reason
    is_below_target = rate.trial_interval[1] < settings.search.success
    return "out of reach" if stop_reason == "converged" and is_below_target else stop_reason


def make_portable_settings(settings: RunSettings, model: Ensemble, directory: Path) -> RunSettings:
    """Return `settings` with the networks' paths relative to the run's `directory`."""
    paths = {
        "prior": to_portable_path(settings.search.prior, directory),
        "features": to_portable_path(settings.search.features, directory),
    }
    search = settings.search.model_copy(update=paths)
    weights = get_model_settings(model, directory)["weights"]
    return settings.model_copy(update={"search": search, "weights": weights})


def _make_background_records(
    backgrounds: Sequence[Background], predictions: Sequence[Prediction]
) -> list[BackgroundRecord]:
    return [
        BackgroundRecord(
            file=background.name,
            answer=prediction,
            placement=background.placement,
            origin=background.fingerprint,
            held_out=background.held_out or None,
            box=background.box,
            box_source=background.box_source,
            is_correct=background.is_correct,
            thumbnail_hash=background.thumbnail_hash,
        )
        for background, prediction in zip(backgrounds, predictions, strict=True)
    ]


def _serialize_critical_widths(trial: Trial) -> list[list[float | None]]:
    """Return the `(photos, views)` widths in millimetres, with None in place of infinity."""
    return [
        [round(width_mm, 1) if width_mm < math.inf else None for width_mm in photo_widths]
        for photo_widths in trial.critical_widths.tolist()
    ]
