"""`refine`: optimise a further round, adapted to photos of the printed sticker."""

import logging
from pathlib import Path
from typing import Any, Unpack

from physpatch.config import OptimizationSettings
from physpatch.errors import UserError
from physpatch.io.discovery import find_media
from physpatch.io.files import PathLike
from physpatch.io.global_state import isolate_global_state
from physpatch.io.model_paths import resolve_portable_path
from physpatch.io.output_directory import require_resumable
from physpatch.io.records import load_run
from physpatch.io.sources import ImageInputs, resolve_sources
from physpatch.models.loading import ModelOptions
from physpatch.runs.create import create_run
from physpatch.runs.load import load_run_model
from physpatch.runs.refine import build_refinement_inputs
from physpatch.schemas.runs import Run

log = logging.getLogger(__name__)


@isolate_global_state
def refine(
    run: PathLike | Run,
    photos: ImageInputs,
    *,
    out: PathLike,
    success: float | None = None,
    likeness: float | None = None,
    max_seconds: float | None = None,
    prior: PathLike | None = None,
    seed: int | None = None,
    **options: Unpack[ModelOptions],
) -> Run:
    """Continue `run` with the poses, lighting and print colours measured in `photos`.

    Args:
        run: The run whose patch was printed.
        photos: Photos, directories or videos of that sticker on the object.
        out: The directory of the new run.
        success, prior, seed, options: As for `optimize`. The defaults are those of `run`.
        likeness: The minimum SSIM. The default is the minimum of `run`, or 0.05 below its SSIM.
        max_seconds: A time limit for the optimisation. It is not inherited from `run`.

    Example:
        >>> physpatch.refine("runs/mug", "shots", out="runs/mug-2")
    """
    previous_run = load_run(run)
    if previous_run.is_universal:
        raise UserError(
            f"{previous_run.folder} has a universal patch, and refine adapts a patch to one "
            "object.\nRun optimize on photos of that object instead."
        )
    sources = find_media(resolve_sources(photos, "photos"))
    output_directory = require_resumable(Path(out))
    stored = previous_run.settings.search
    overrides: dict[str, Any] = {
        "success": stored.success if success is None else success,
        "seed": stored.seed if seed is None else seed,
        "max_seconds": max_seconds,
        "prior": str(prior or resolve_portable_path(stored.prior, previous_run.folder)),
        "features": resolve_portable_path(stored.features, previous_run.folder),
    }
    optimization = OptimizationSettings(**dict(stored) | overrides)

    model, is_original_model = load_run_model(previous_run, **options)
    if not is_original_model:
        log.warning("This model differs from the one that %s was made with.", previous_run.folder)
    inputs = build_refinement_inputs(
        previous_run, sources, model, optimization, likeness, output_directory
    )
    return create_run(inputs, model, output_directory)
