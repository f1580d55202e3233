"""Optimising a patch in this process, without the scoring and the report of `optimize`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import physpatch
from benchmarks.data import Case
from physpatch.eot.backgrounds import compute_stored_short_side
from physpatch.evaluation.markers import ObjectPhotos
from physpatch.imaging.conversion import to_image
from physpatch.io.artwork import read_artwork
from physpatch.io.discovery import find_media
from physpatch.io.sources import resolve_source, resolve_sources
from physpatch.patch.base import OptimizationResult
from physpatch.patch.scheduling import run_job
from physpatch.runs.create import PreparedRun, prepare_run
from physpatch.runs.hooks import CallbackDriver, PatchLayout
from physpatch.runs.options import PatchOptions


def prepare_case(case: Case, artwork_path: Path, model_name: str, **options: Any) -> PreparedRun:
    """Load the networks and the training photos. `options` are keywords of `optimize`."""
    model = physpatch.load_model(model_name, device="cpu")
    sources = find_media(resolve_sources(case.training_photos, "backgrounds"))
    photos = ObjectPhotos.from_sources(
        sources, compute_stored_short_side(model.preprocessings), None
    )
    inputs = PatchOptions.from_keywords(**options).build_inputs(
        photos,
        read_artwork(resolve_source(artwork_path, "art")),
        model,
        label=None,
        target=case.target,
        is_masked=False,
        directory=artwork_path.parent,
    )
    return prepare_run(inputs, model)


def write_optimized_patch(
    prepared: PreparedRun, patch_path: Path, max_seconds: float | None = None
) -> OptimizationResult:
    prepared = replace(prepared, method=prepared.method.with_time_limit(max_seconds))
    driver = CallbackDriver(None, PatchLayout(channel_count=3, has_batch_axis=False))
    result = run_job(prepared.optimize_patch(driver)).result
    to_image(result.patch.to_rgba()).save(patch_path)
    return result
