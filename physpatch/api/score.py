"""`score`: simulate a saved patch again, against another model or on other images."""

from functools import partial
from pathlib import Path
from typing import Any

from physpatch.config import DEFAULT_OPTIMIZATION, IDENTITY_RANGES, TransformRanges
from physpatch.eot.pipeline import EOTPipeline
from physpatch.eot.surfaces import create_surface
from physpatch.errors import UserError, format_option
from physpatch.evaluation.measurement import load_run_profile
from physpatch.io.annotations import AnnotationIndex
from physpatch.io.artwork import read_artwork
from physpatch.io.datasets import find_images
from physpatch.io.discovery import find_media
from physpatch.io.files import PathLike, require_empty_directory
from physpatch.io.global_state import isolate_global_state
from physpatch.io.records import resolve_run_or_image
from physpatch.io.sources import ImageInput, ImageInputs, ImageSource, resolve_sources
from physpatch.models.loading import ModelOptions, load_ensemble, pop_model_options
from physpatch.runs.datasets.reader import LabelledDataset
from physpatch.runs.datasets.replay import replay_patch, shuffle_pixels
from physpatch.runs.load import load_run_model, resolve_run_classes
from physpatch.runs.save import save_score
from physpatch.runs.score import score_run
from physpatch.schemas.runs import Run, ScoreResult


@isolate_global_state
def score(
    run: ImageInput | Run,
    *,
    on: ImageInputs | None = None,
    boxes: PathLike | None = None,
    label: str | int | None = None,
    target: str | int | None = None,
    digital: bool = False,
    out: PathLike | None = None,
    **options: Any,
) -> ScoreResult:
    """Measure the simulated attack success rate of a patch, without optimising it.

    Args:
        run: A run, or any image to use as the patch.
        on: For an ordinary run, photos of an unpatched object, by default the run's. For an image
            or a universal run, a dataset as `attack` takes it.
        boxes: YOLO text files or a COCO JSON file with the object's box in each image of `on`.
        label, target: The true and the target class. The defaults are the run's. On a dataset,
            `label` selects the images of one class.
        digital: On a dataset, paste the patch unchanged, with no printer or camera.
        out: An empty or new directory for `results.json` and `report.html`.
        options: Options of `load_model`, and on a dataset also fields of
            `physpatch.config.TransformRanges`. They override the run's.

    Example:
        >>> physpatch.score("runs/mug", model="resnet18.a1_in1k").summary
        >>> physpatch.score("patch.png", on="images", target="toaster").per_class
    """
    model_options = pop_model_options(options)
    range_overrides = IDENTITY_RANGES | options | {"digital": True} if digital else options
    TransformRanges(**range_overrides)
    run_or_image = resolve_run_or_image(run, "run")
    sources = None if on is None else resolve_sources(on, "on")
    if boxes is not None and sources is None:
        raise UserError(
            f"{format_option('boxes', boxes)} annotates the photos of the {format_option('on')} "
            f"option, which is not set.\nSet that option too, or omit {format_option('boxes')}."
        )
    directory = None if out is None else require_empty_directory(out)
    if not isinstance(run_or_image, Run) or run_or_image.is_universal:
        return _score_on_dataset(
            run_or_image, sources, boxes, label, target, range_overrides, model_options, directory
        )
    if range_overrides:
        raise UserError(
            f"{format_option('digital' if digital else min(options))} does not apply to an "
            f"ordinary run, which is scored in its own ranges.\nPass {run_or_image.patch} instead."
        )

    sources = sources and find_media(sources)
    annotations = None if boxes is None else AnnotationIndex(boxes)
    model, is_original_model = load_run_model(run_or_image, **model_options)
    result, scorer = score_run(
        run_or_image,
        model,
        is_original_model=is_original_model,
        directory=directory or Path(),
        sources=sources,
        annotations=annotations,
        label=label,
        target=target,
    )
    if directory:
        save_score(
            result, directory, model.identities, scorer.render_examples(), scorer.backgrounds
        )
    return result


def _score_on_dataset(
    run_or_image: Run | ImageSource,
    sources: list[ImageSource] | None,
    boxes: PathLike | None,
    label: str | int | None,
    target: str | int | None,
    range_overrides: dict[str, Any],
    model_options: ModelOptions,
    directory: Path | None,
) -> ScoreResult:
    if sources is None:
        raise UserError(
            "This patch has no photos of its own to be scored on.\n"
            f"Pass a dataset as {format_option('on')}."
        )
    items = find_images(sources, boxes)
    run = profile = surface = None
    is_original_model = False
    if isinstance(run_or_image, Run):
        run = run_or_image
        patch, control = read_artwork(run.patch), read_artwork(run.artwork)
        ranges = TransformRanges(**dict(run.settings.transforms) | range_overrides)
        if not ranges.digital:
            profile = load_run_profile(run)
            surface = create_surface(run.settings.size_mm, run.settings.wrap_mm)
        model, is_original_model = load_run_model(run, **model_options)
        label, target = resolve_run_classes(run, model.classes, label, target)
    else:
        patch = read_artwork(run_or_image)
        control = shuffle_pixels(patch)
        ranges = TransformRanges(**range_overrides)
        model = load_ensemble(**model_options)

    result, scorer = replay_patch(
        patch,
        control,
        LabelledDataset(items, model, label),
        ranges,
        partial(EOTPipeline, ranges=ranges, profile=profile, surface=surface, device=model.device),
        label=label,
        target=target,
        directory=directory or Path(),
        seed=run.settings.search.seed if run else DEFAULT_OPTIMIZATION.seed,
        run=run,
        is_original_model=is_original_model,
    )
    if directory:
        save_score(result, directory, model.identities, scorer.examples)
    return result
