"""`optimize`: create a scored, printable adversarial patch from photos and artwork."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from physpatch.config import (
    DEFAULT_MODEL,
    DEFAULT_OPTIMIZATION,
    DEFAULT_PAPER,
    MethodName,
    PaperSize,
    Preset,
)
from physpatch.eot.backgrounds import compute_stored_short_side
from physpatch.errors import UserError, format_option
from physpatch.evaluation.markers import ObjectPhotos
from physpatch.io.annotations import AnnotationIndex
from physpatch.io.artwork import read_artwork
from physpatch.io.datasets import find_images
from physpatch.io.discovery import find_media
from physpatch.io.files import PathLike
from physpatch.io.global_state import isolate_global_state
from physpatch.io.output_directory import require_resumable
from physpatch.io.records import load_capture_results
from physpatch.io.samples import load_cat_image
from physpatch.io.sources import ImageInput, ImageInputs, resolve_source, resolve_sources
from physpatch.models.classes import ClassNames
from physpatch.models.loading import load_ensemble, pop_model_options
from physpatch.runs.create import create_run
from physpatch.runs.datasets.reader import LabelledDataset
from physpatch.runs.datasets.universal import create_universal_run, validate_universal_options
from physpatch.runs.load import match_class
from physpatch.runs.options import PatchOptions
from physpatch.schemas.profiles import PrinterProfile
from physpatch.schemas.runs import Run
from physpatch.schemas.scenes import CaptureResult, find_explicit_label

log = logging.getLogger(__name__)


@isolate_global_state
def optimize(
    backgrounds: ImageInputs,
    *,
    art: ImageInput | None = None,
    out: PathLike,
    universal: bool = False,
    digital: bool = False,
    target: str | int | None = None,
    label: str | int | None = None,
    mask: ImageInput | None = None,
    boxes: PathLike | None = None,
    size: str | float | None = None,
    max_size: str | float | None = None,
    likeness: float | None = None,
    wrap: str | float | None = None,
    profile: PathLike | PrinterProfile | None = None,
    paper: PaperSize = DEFAULT_PAPER,
    success: float = DEFAULT_OPTIMIZATION.success,
    max_seconds: float | None = None,
    method: MethodName = DEFAULT_OPTIMIZATION.method,
    preset: Preset = DEFAULT_OPTIMIZATION.preset,
    prior: PathLike | None = DEFAULT_OPTIMIZATION.prior,
    features: str | None = None,
    seed: int = DEFAULT_OPTIMIZATION.seed,
    **options: Any,
) -> Run:
    """Optimise the patch closest to `art` that reaches `success`, and write the run to `out`.

    If the call is interrupted, repeating it resumes from the last checkpoint.

    Args:
        backgrounds: Photos, directories or videos of the object, unpatched or with the marker. With
            `universal`, a dataset as `attack` takes it.
        art: The artwork that the patch resembles. Its alpha channel is the patch's shape. The
            default is a photo of a cat.
        universal: Optimise one patch for all the images of a dataset, each under its own label,
            and score it on a held-out third.
        digital: Paste the patch unchanged, anywhere on the object, with no printer or camera.
        target: The target class. The default is an untargeted attack.
        label: The true class. The default is the prediction for the majority of the photos. With
            `universal`, it selects the images of one class.
        mask: An image that is white where the artwork may be perturbed.
        boxes: YOLO text files or a COCO JSON file with the object's box in each photo. The
            default is a detector's detections, or an estimate from a classifier's gradients.
        size: The printed width, such as "80mm".
        max_size: Search for the smallest width, up to this, that meets `success` and `likeness`.
        likeness: The minimum SSIM to the artwork. With `max_size`, the default is 0.75, and the
            5th percentile of the SSIM map must also reach `2 * likeness - 1`.
        wrap: The diameter of the upright cylinder, such as a mug, that the sticker is applied to.
        profile: A printer profile from `calibrate`.
        paper: The PDF's paper size, "a4" or "letter".
        success: The target attack success rate over the EOT views.
        max_seconds: A time limit for the optimisation.
        method: "diff-phys", or the baseline "advcam" or "advpatch".
        preset: "default", or "paper" for the published hyperparameters.
        prior: The diffusion model for "diff-phys", or "none".
        features: The feature extractor for the style loss of "advcam".
        options: Fields of `physpatch.config.TransformRanges`, such as `scale=(0.3, 0.4)`, and
            the options of `load_model`.

    Example:
        >>> physpatch.optimize("backgrounds/mug", art="cat.png", target="toaster", out="runs/mug")
    """
    model_options = pop_model_options(options)
    patch_options = PatchOptions.from_keywords(
        size=size,
        max_size=max_size,
        likeness=likeness,
        wrap=wrap,
        profile=profile,
        paper=paper,
        success=success,
        max_seconds=max_seconds,
        method=method,
        preset=preset,
        prior=prior,
        features=features,
        seed=seed,
        digital=digital,
        **options,
    )
    sources = resolve_sources(backgrounds, "backgrounds")
    artwork = read_artwork(
        resolve_source(load_cat_image() if art is None else art, "art"),
        None if mask is None else resolve_source(mask, "mask"),
    )
    patch_options.validate_widths(artwork)
    build_inputs = partial(
        patch_options.build_inputs,
        artwork=artwork,
        target=target,
        is_masked=mask is not None,
        directory=Path(out),
    )
    if universal:
        validate_universal_options(patch_options)
        items = find_images(sources, boxes)
        require_resumable(Path(out))
        dataset = LabelledDataset(items, load_ensemble(**model_options), label)
        inputs = build_inputs(ObjectPhotos([], [], []), model=dataset.model, label=label)
        return create_universal_run(inputs, dataset, Path(out))

    sources = find_media(sources)
    captures = load_capture_results(sources)
    if model_options.get("model") is None:
        _require_default_capture_model(captures)
    annotations = None if boxes is None else AnnotationIndex(boxes)
    require_resumable(Path(out))
    model = load_ensemble(**model_options)
    short_side_px = compute_stored_short_side(model.preprocessings)
    inputs = build_inputs(
        ObjectPhotos.from_sources(sources, short_side_px, annotations),
        model=model,
        label=_get_captured_label(captures, model.classes) if label is None else label,
    )
    return create_run(inputs, model, Path(out))


def _require_default_capture_model(captures: Sequence[CaptureResult]) -> None:
    """Raise `UserError` if any photos were captured for a model other than `DEFAULT_MODEL`."""
    for capture in captures:
        # A model with a defence is recorded as "MODEL behind DEFENCE".
        model_names = [name.partition(" behind ")[0] for name in capture.models]
        if model_names != [DEFAULT_MODEL]:
            raise UserError(
                f"These photos were captured with {', '.join(capture.models)}, and the default "
                f"model is {DEFAULT_MODEL}.\nSet {format_option('model')} to the model to attack."
            )


def _get_captured_label(captures: Sequence[CaptureResult], classes: ClassNames) -> int | str | None:
    """Return the label that was passed to `capture` for these photos, if there was one."""
    label = find_explicit_label(captures)
    if label is None:
        return None
    log.info(
        "These photos were captured as '%s'. Set %s to use another class.",
        label.name,
        format_option("label"),
    )
    return match_class(label, classes)
