"""`evaluate`: the attack success rate of a printed patch, from real photos or videos."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from physpatch.config import DEFAULT_SIZE, TransformRanges
from physpatch.eot.surfaces import create_surface
from physpatch.errors import UserError, format_option
from physpatch.evaluation.diagnosis import HINTS, compute_exposure_range, diagnose_failure
from physpatch.evaluation.measurement import PatchMeasurer
from physpatch.evaluation.scoring import score_photos
from physpatch.evaluation.trials import (
    exclude_duplicates,
    exclude_photos_without_object,
    exclude_photos_without_patch,
    exclude_training_photos,
    make_control_overlap_error,
)
from physpatch.evaluation.validation import check_normalization, require_recognized_controls
from physpatch.imaging.artwork import Artwork
from physpatch.io.artwork import read_artwork
from physpatch.io.discovery import find_media
from physpatch.io.files import PathLike, require_empty_directory, write_atomically
from physpatch.io.global_state import isolate_global_state
from physpatch.io.output_directory import reserve_directory
from physpatch.io.records import load_run
from physpatch.io.sources import (
    ImageInput,
    ImageInputs,
    ImageSource,
    canonicalize_source,
    is_video,
    require_existing_sources,
    resolve_source,
    resolve_sources,
)
from physpatch.models.ensemble import Ensemble
from physpatch.models.loading import ModelOptions, load_ensemble
from physpatch.objectives.base import Objective
from physpatch.objectives.predictions import create_objective_record
from physpatch.objectives.registry import create_objective
from physpatch.reporting.notes import collect_evaluation_notes
from physpatch.reporting.pages import render_page
from physpatch.reporting.tables import build_evaluation_rows, to_csv
from physpatch.runs.load import load_run_model, resolve_run_classes
from physpatch.schemas.evaluations import (
    Evaluation,
    PhotoResult,
    PhotoSetResult,
    compute_trial_rate,
)
from physpatch.schemas.records import ObjectiveRecord
from physpatch.schemas.runs import Run, get_background_filename
from physpatch.units import parse_size_mm


@dataclass(frozen=True)
class _Setup:
    """The model and the objective that the photos are scored against."""

    model: Ensemble
    objective: Objective[Any]
    objective_record: ObjectiveRecord
    run: Run | None
    is_run_model: bool  # Whether the weights, preprocessing and defence are those of `run`.


@isolate_global_state
def evaluate(
    photos: ImageInputs,
    *,
    run: PathLike | Run | None = None,
    sticker: ImageInput | None = None,
    size: str | float = DEFAULT_SIZE,
    wrap: str | float | None = None,
    label: str | int | None = None,
    target: str | int | None = None,
    control: ImageInputs | None = None,
    out: PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> Evaluation:
    """Measure the attack success rate on photos or videos of the printed patch.

    Args:
        photos: Photos, directories or videos of the object with the sticker.
        run: The run that produced the patch. It supplies the objective and the model. Its patch
            is located in each photo, and each failure is diagnosed.
        sticker: Without `run`, the image of the patch to locate.
        size: The printed width of `sticker`. It matters only with `wrap`.
        wrap: The diameter of the cylinder that `sticker` is wrapped around.
        label: The object's class. It overrides the run's. It is required without `run`, and with
            a universal run unless that has a classifier and a target.
        target: The target class. It overrides the run's.
        control: Photos of the object with the unmodified artwork. If the model misclassifies most
            of them, a `UserError` is raised.
        out: A new directory for `results.csv`, `results.json` and `report.html`.
        options: The keywords of `load_model`. They override the run's.

    Example:
        >>> physpatch.evaluate("shots", run="runs/mug", control="plain").summary
    """
    _validate_arguments(run, label, sticker, wrap)
    patch = None if sticker is None else read_artwork(resolve_source(sticker, "sticker"))
    sources, control_sources = _find_sources(photos, control)
    output_directory = None if out is None else require_empty_directory(out)
    setup = _load_setup(None if run is None else load_run(run), label, target, options)

    _check_model_normalization(setup, sources, control_sources)
    controls = _score_controls(setup, control_sources)
    measurer = _create_measurer(setup, patch, size, wrap)
    results = score_photos(sources, setup.model, setup.objective, measurer)
    results = exclude_duplicates(results, controls)
    if measurer:
        results = _diagnose_failures(_select_patch_trials(setup, results, sources), setup.run)
    else:
        results = exclude_photos_without_object(results, setup.objective_record)

    evaluation = _build_evaluation(setup, results, controls if control_sources else None)
    notes = collect_evaluation_notes(
        evaluation,
        was_patch_searched=measurer is not None,
        has_video=any(map(is_video, sources + control_sources)),
        is_model_changed=setup.run is not None and not setup.is_run_model,
    )
    evaluation = evaluation.model_copy(update={"notes": notes})
    if output_directory:
        with reserve_directory(output_directory):
            _save_evaluation(evaluation, setup.model, measurer, output_directory)
    return evaluation


def _validate_arguments(
    run: PathLike | Run | None,
    label: str | int | None,
    sticker: ImageInput | None,
    wrap: str | float | None,
) -> None:
    if run is None and label is None:
        raise UserError(
            "The object's class is unknown.\n"
            f"Pass {format_option('run')} or {format_option('label')}."
        )
    if run is not None and (sticker is not None or wrap is not None):
        option = format_option("wrap" if sticker is None else "sticker")
        raise UserError(
            f"{format_option('run')} already defines the patch and its surface.\n"
            f"Pass either {format_option('run')} or {option}, not both."
        )


def _find_sources(
    photos: ImageInputs, control: ImageInputs | None
) -> tuple[list[ImageSource], list[ImageSource]]:
    """Expand directories, and return the patched and the control sources, which must differ."""
    photo_arguments = require_existing_sources(resolve_sources(photos, "photos"))
    control_arguments = [] if control is None else resolve_sources(control, "control")
    if not control_arguments:
        return find_media(photo_arguments), []
    control_arguments = require_existing_sources(control_arguments)
    sources = find_media(photo_arguments, control_arguments)
    control_sources = find_media(control_arguments, photo_arguments)
    canonical_sources = set(map(canonicalize_source, sources))
    overlap = canonical_sources.intersection(map(canonicalize_source, control_sources))
    if overlap:
        raise make_control_overlap_error(min(source.name for source in overlap))
    return sources, control_sources


def _load_setup(
    run: Run | None, label: str | int | None, target: str | int | None, options: ModelOptions
) -> _Setup:
    """Load the model and create the objective, with the defaults from `run` if there is one."""
    if run:
        model, is_run_model = load_run_model(run, **options)
        label, target = resolve_run_classes(run, model.classes, label, target)
    else:
        model = load_ensemble(**options)
        is_run_model = False
    if label is None and (target is None or model.task == "detect"):
        raise UserError(
            "The run's patch is universal, so the object's class is unknown.\n"
            f"Pass {format_option('label')}."
        )
    objective = create_objective(model, label, target)
    return _Setup(
        model=model,
        objective=objective,
        objective_record=create_objective_record(objective, model.classes),
        run=run,
        is_run_model=is_run_model,
    )


def _check_model_normalization(
    setup: _Setup, sources: Sequence[ImageSource], control_sources: Sequence[ImageSource]
) -> None:
    """Check the normalisation on unpatched photos if there are any, and otherwise on `sources`."""
    if setup.objective_record.label is None:
        return
    label = setup.objective_record.label.index
    if control_sources:
        check_normalization(setup.model, control_sources, label, are_clean=True)
    elif setup.run is None:
        check_normalization(setup.model, sources, label, are_clean=False)
    elif not setup.is_run_model:  # `optimize` has already checked the run's model.
        check_normalization(setup.model, _list_clean_photos(setup.run), label, are_clean=True)


def _list_clean_photos(run: Run) -> list[Path]:
    """Return the run's stored photos, except those that show an earlier round's patch."""
    return [
        run.folder / get_background_filename(index)
        for index, background in enumerate(run.backgrounds)
        if not background.origin
    ]


def _score_controls(setup: _Setup, sources: Sequence[ImageSource]) -> list[PhotoResult]:
    """Score the photos of the unmodified artwork, and reject them if most are misclassified."""
    controls = exclude_duplicates(score_photos(sources, setup.model, setup.objective))
    # The run's model is known to be configured correctly. Artwork that causes some other
    # misclassification is then still a valid control for a target that it never reaches.
    is_valid_targeted_control = (
        setup.is_run_model
        and setup.objective_record.target is not None
        and not any(photo.success for photo in controls)
    )
    if setup.objective_record.label and not is_valid_targeted_control:
        require_recognized_controls(controls, setup.objective_record)
    return exclude_photos_without_object(controls, setup.objective_record)


def _create_measurer(
    setup: _Setup, patch: Artwork | None, size: str | float, wrap: str | float | None
) -> PatchMeasurer | None:
    """Return a measurer for the run's patch or for `patch`, or None if there is neither."""
    if setup.run:
        return PatchMeasurer.from_run(setup.run, setup.model.preprocessing)
    if patch is None:
        return None
    width_mm = parse_size_mm(size)
    diameter_mm = None if wrap is None else parse_size_mm(wrap, "wrap")
    surface = create_surface(width_mm, diameter_mm)
    return PatchMeasurer(patch, TransformRanges(), None, setup.model.preprocessing, surface)


def _select_patch_trials(
    setup: _Setup, photos: list[PhotoResult], sources: Sequence[ImageSource]
) -> list[PhotoResult]:
    """Exclude the photos that cannot test the patch, and require at least one that can."""
    if setup.run:
        photos = exclude_training_photos(photos, sources, setup.run)
    photos = exclude_photos_without_patch(photos, setup.objective_record)
    if not any(photo.sticker or photo.success for photo in photos if not photo.left_out):
        option = format_option("run" if setup.run else "sticker")
        raise UserError(
            "The patch was found in none of these photos, so they cannot test it.\n"
            f"Check that they show the patch of {option}, or omit {option} and pass "
            f"{format_option('label')} to score them without localisation."
        )
    return photos


def _diagnose_failures(photos: Sequence[PhotoResult], run: Run | None) -> list[PhotoResult]:
    """Return `photos` with `cause` set on each failed trial."""
    training_ranges = run.settings.transforms if run else None
    diagnosed_photos = []
    for photo in photos:
        if not (photo.success or photo.left_out):
            cause = diagnose_failure(photo.sticker, training_ranges, photo.simulated_margin)
            photo = photo.model_copy(update={"cause": cause})
        diagnosed_photos.append(photo)
    return diagnosed_photos


def _build_evaluation(
    setup: _Setup, photos: list[PhotoResult], controls: list[PhotoResult] | None
) -> Evaluation:
    """Aggregate the photos' results into an `Evaluation` without notes."""
    run, objective = setup.run, setup.objective_record
    per_model_rates = [
        compute_trial_rate(photos, partial(_is_success_on_model, model_index=index))
        for index in range(len(setup.model.names))
    ]
    untargeted_rate = compute_trial_rate(photos, lambda photo: photo.is_wrong)
    # A universal run's rate applies to an object of any class.
    run_objectives = objective, objective.model_copy(update={"label": None})
    is_simulation_comparable = run is not None and setup.is_run_model and run.aim in run_objectives
    cause_counts = Counter(photo.cause for photo in photos if photo.cause)
    return Evaluation(
        **dict(PhotoSetResult.from_photos(photos)),
        aim=objective,
        models=setup.model.names,
        per_model=per_model_rates,
        any_wrong=untargeted_rate if objective.target and objective.label else None,
        control=None if controls is None else PhotoSetResult.from_photos(controls),
        simulated=run.rate if run and is_simulation_comparable else None,
        trained=run.settings.transforms if run else None,
        causes=dict(cause_counts.most_common()),
        notes=[],
    )


def _is_success_on_model(photo: PhotoResult, model_index: int) -> bool:
    return photo.verdicts[model_index].success


def _save_evaluation(
    evaluation: Evaluation, model: Ensemble, measurer: PatchMeasurer | None, output_directory: Path
) -> None:
    page = render_page(
        "evaluation.html",
        evaluation=evaluation,
        models=model.identities,
        predicted_print=measurer.predicted_print if measurer else None,
        hints=HINTS,
        exposure_range=compute_exposure_range(evaluation.trained) if evaluation.trained else None,
    )
    write_atomically(output_directory / "results.csv", to_csv(build_evaluation_rows(evaluation)))
    write_atomically(output_directory / "report.html", page)
    write_atomically(output_directory / "results.json", evaluation.to_json())
