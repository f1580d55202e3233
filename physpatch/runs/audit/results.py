"""Deriving an object's audit result from its run."""

from typing import Any

import numpy as np

from physpatch.io.artwork import read_artwork
from physpatch.reporting.notes import describe_infeasible_photos, describe_shortfall
from physpatch.runs.audit.areas import (
    AREA_DECIMALS,
    Array,
    compute_patch_area,
    compute_required_areas,
    estimate_area_interval,
    stack_critical_areas,
)
from physpatch.schemas.audits import HIGH_SUCCESS_RATE, AuditPhoto, ObjectResult
from physpatch.schemas.runs import Run

# A success counts as occlusion if the unmodified artwork raises the unpatched success rate by at
# least `MIN_ARTWORK_GAIN`, and by at least `MIN_ARTWORK_GAIN_FRACTION` of the patch's gain.
MIN_ARTWORK_GAIN = 0.1
MIN_ARTWORK_GAIN_FRACTION = 0.6


def add_run_results(result: ObjectResult, run: Run) -> ObjectResult:
    """Return `result`, which has the object's clean accuracy, with the results of its `run`."""
    settings = run.settings
    assert settings.max_size_mm
    run_area = compute_patch_area(read_artwork(run.artwork), settings.transforms.scale)
    area_per_mm2 = run_area / settings.size_mm**2
    max_area = round(area_per_mm2 * settings.max_size_mm**2, AREA_DECIMALS)
    photos = _make_audit_photos(run, area_per_mm2)
    areas = stack_critical_areas(photos)
    area_fields = _estimate_area_fields(areas, settings.search.success, run_area, max_area)

    notes = []
    if "area" in area_fields:
        infeasible_names = [
            photo.file for index, photo in enumerate(photos) if np.isinf(areas[:, index]).all()
        ]
        notes += describe_infeasible_photos(infeasible_names)
    shortfall_notes = describe_shortfall(run)
    notes += [note for note in run.notes if note not in shortfall_notes]
    fields = {
        "max_area": max_area,
        "size_mm": settings.size_mm,
        "rate": run.rate,
        "artwork": run.controls.artwork,
        "covers": run.is_occlusion or _is_artwork_sufficient(run),
        "occluded_fraction": run.occluded_fraction,
        "ssim": run.likeness.ssim,
        "taken_for": run.taken_for,
        "steps": run.steps,
        "seconds": run.seconds,
        "attack_fault": _describe_attack_fault(run, areas),
        "notes": notes,
        "photos": photos,
    }
    return result.model_copy(update=area_fields | fields)


def _make_audit_photos(run: Run, area_per_mm2: float) -> list[AuditPhoto]:
    """Return each photo's record, with its critical widths converted to areas."""
    assert run.critical_widths_mm

    def convert_to_area(width_mm: float | None) -> float | None:
        return None if width_mm is None else round(area_per_mm2 * width_mm**2, AREA_DECIMALS)

    return [
        AuditPhoto(
            file=background.file,
            thumbnail_hash=str(background.thumbnail_hash),
            is_correct=bool(background.is_correct),
            box=background.box,
            critical_areas=[
                [convert_to_area(width_mm) for width_mm in restart[index]]
                for restart in run.critical_widths_mm
            ],
        )
        for index, background in enumerate(run.backgrounds)
    ]


def _estimate_area_fields(
    areas: Array, target_rate: float, run_area: float, max_area: float
) -> dict[str, Any]:
    """Return `area` and `area_95` with their intervals, omitting those above the size limit.

    Args:
        run_area: The area of the saved patch, which is reported for `target_rate`.
    """
    fields: dict[str, Any] = {}
    for field_name, success_rate in ("area", target_rate), ("area_95", HIGH_SUCCESS_RATE):
        required_area = float(compute_required_areas(areas, success_rate).min())
        if required_area == np.inf:
            continue
        area = run_area if success_rate == target_rate else required_area
        fields[field_name] = area
        fields[f"{field_name}_interval"] = estimate_area_interval(
            areas, success_rate, area, max_area
        )
    return fields


def _is_artwork_sufficient(run: Run) -> bool:
    """Return whether the unmodified artwork accounts for most of the patch's success rate."""
    clean_rate = run.controls.bare.success_rate
    min_gain = max(MIN_ARTWORK_GAIN, MIN_ARTWORK_GAIN_FRACTION * (run.success_rate - clean_rate))
    return run.controls.artwork.success_rate - clean_rate >= min_gain


def _describe_attack_fault(run: Run, areas: Array) -> str | None:
    """Return why the run's area is not evidence of robustness, or None if it is."""
    if run.stopped == "time limit":
        return "--max-seconds cut the attack short"
    if _is_perturbation_required(run, areas) and not run.is_attack_effective:
        return (
            "the attack did not raise the margins above the unmodified artwork's; check "
            "--surrogate, --defence and --likeness"
        )
    return None


def _is_perturbation_required(run: Run, areas: Array) -> bool:
    """Return False if the unmodified artwork may reach the target at the smallest searched size."""
    target_rate = run.settings.search.success
    is_smallest_size = compute_required_areas(areas, target_rate).min() == areas.min()
    return not is_smallest_size or run.controls.artwork.interval[1] < target_rate
