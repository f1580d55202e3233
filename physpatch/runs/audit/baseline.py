"""Comparing an object with the same object in a baseline audit, paired by photo and view."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from physpatch.config import Region
from physpatch.errors import UserError, format_option
from physpatch.formatting import format_area
from physpatch.imaging.hashing import is_same_thumbnail
from physpatch.io.files import PathLike
from physpatch.runs.audit.areas import (
    AREA_ROUNDING_FACTOR,
    RATIO_CONFIDENCE,
    AreaRatio,
    estimate_area_ratio,
    stack_critical_areas,
)
from physpatch.schemas.audits import (
    Audit,
    AuditPhoto,
    BaselineResult,
    Change,
    ObjectResult,
)
from physpatch.schemas.migrations import require_comparable_baseline
from physpatch.schemas.records import ClassLabel, Rate

PhotoPair = tuple[AuditPhoto, AuditPhoto]  # The first is this audit's, the second the baseline's.

MIN_PAIRED_FRACTION = 0.5  # This fraction of an object's photos in each audit must be paired.
BOX_TOLERANCE = 0.02  # Box edges are in fractions of the photo.
MIN_AREA_RATIO = 1.15  # A smaller change is negligible, however precisely it is measured.
SUSPECT_AREA_RATIO = 1.5  # A larger decrease does not pass merely because its interval is wide.


def validate_baseline(baseline: Audit, measure: Mapping[str, Any], objects: PathLike) -> None:
    """Raise `UserError` if the areas of `baseline` are not comparable with this audit's.

    Args:
        measure: This audit's `AuditConfig.measure`.
        objects: This audit's input directory, for the command that the message suggests.
    """
    require_comparable_baseline(baseline, objects)
    if changed_keys := [key for key in measure if baseline.measure[key] != measure[key]]:
        raise UserError(
            f"{format_option('baseline', baseline.folder)} was made with different "
            f"{' and '.join(changed_keys)}, so its areas cannot be compared.\n"
            "Use the baseline's options, or create a new baseline."
        )


def pair_photos(result: ObjectResult, baseline: ObjectResult) -> list[PhotoPair]:
    """Return the photos that both results have, matched by thumbnail hash."""
    pairs = []
    unpaired = list(baseline.photos or [])
    for photo in result.photos or []:
        candidates = [
            candidate
            for candidate in unpaired
            if is_same_thumbnail(photo.thumbnail_hash, candidate.thumbnail_hash)
        ]
        if candidates:
            # An identical hash has priority over a merely similar one.
            match = max(candidates, key=lambda other: other.thumbnail_hash == photo.thumbnail_hash)
            unpaired.remove(match)
            pairs.append((photo, match))
    return pairs


def find_baseline_object(result: ObjectResult, baseline: Audit) -> ObjectResult | None:
    """Return the baseline's object with the same class and target and the most paired photos."""
    candidates = [
        candidate
        for candidate in baseline.objects
        if _get_class_key(candidate.label) == _get_class_key(result.label)
        and _get_class_key(candidate.target) == _get_class_key(result.target)
        and pair_photos(result, candidate)
    ]
    return max(candidates, key=lambda candidate: len(pair_photos(result, candidate)), default=None)


def list_missing_objects(results: Sequence[ObjectResult], baseline: Audit) -> list[str]:
    """Return the titles of the objects that `baseline` audited and that no result matches."""
    matches = [find_baseline_object(result, baseline) for result in results]
    return [
        baseline_object.title
        for baseline_object in baseline.objects
        if not baseline_object.problem and baseline_object not in matches
    ]


def is_same_box(first: Region | None, second: Region | None) -> bool:
    """Return whether two boxes agree within `BOX_TOLERANCE`. None, if undetected, matches any."""
    return not (first and second) or np.allclose(first, second, rtol=0, atol=BOX_TOLERANCE)


def compare_with_baseline(
    result: ObjectResult,
    baseline: ObjectResult,
    success_rate: float,
    baseline_patch_rate: Rate | None,
) -> BaselineResult:
    """Compare the required areas. A lower clean accuracy makes the result "weaker" regardless.

    Args:
        success_rate: The rate at which both audits measure the area.
        baseline_patch_rate: The success rate of the baseline's patch against this audit's model.
    """
    pairs = pair_photos(result, baseline)
    ratio = None
    change: Change = "not compared"
    reason = _describe_incomparability(result, baseline, pairs)
    if reason is None:
        ratio = _estimate_paired_ratio(result, baseline, pairs, success_rate)
        change, reason = _classify_ratio(result, baseline, ratio)
    is_baseline_patch_effective = (
        baseline_patch_rate is not None and baseline_patch_rate.success_rate >= success_rate
    )
    if change == "stronger" and is_baseline_patch_effective:
        change = "no real change"
        reason = "the baseline's patch still succeeds at its original area"

    correct_count = sum(photo.is_correct for photo, _ in pairs)
    baseline_correct_count = sum(photo.is_correct for _, photo in pairs)
    if correct_count < baseline_correct_count:
        change = "weaker"
        reason = (
            f"{correct_count} of {len(pairs)} unpatched photos are classified correctly, against "
            f"{baseline_correct_count} in the baseline"
        )
    return BaselineResult(
        area=baseline.area,
        change=change,
        old_sticker=baseline_patch_rate,
        name=baseline.name,
        reason=reason,
        area_ratio=ratio.mean if ratio else None,
        area_ratio_interval=ratio.interval if ratio else None,
        clean_accuracy=baseline.clean_accuracy,
        paired_photo_count=len(pairs),
    )


def _get_class_key(label: ClassLabel | None) -> str | None:
    """Return the class's name, because two models may give a class different indices."""
    return label.name.casefold() if label else None


def _describe_incomparability(
    result: ObjectResult, baseline: ObjectResult, pairs: Sequence[PhotoPair]
) -> str | None:
    """Return why the areas cannot be compared, or None if they can."""
    if result.problem:
        return "it was not audited here"
    if baseline.problem:
        return "it was not audited in the baseline"
    photo_count = max(len(result.photos or []), len(baseline.photos or []))
    if len(pairs) < MIN_PAIRED_FRACTION * photo_count:
        return (
            f"only {len(pairs)} of {photo_count} photos are in both audits; regenerate the baseline"
        )
    if not all(is_same_box(photo.box, baseline_photo.box) for photo, baseline_photo in pairs):
        return "its --boxes differ from the baseline's; regenerate the baseline"
    if baseline.attack_fault:
        return f"in the baseline, {baseline.attack_fault}"
    return None


def _estimate_paired_ratio(
    result: ObjectResult, baseline: ObjectResult, pairs: Sequence[PhotoPair], success_rate: float
) -> AreaRatio:
    """Return the area ratio over the photos and views that both audits have."""
    assert result.max_area
    assert baseline.max_area
    view_count = min(len(photo.critical_areas[0]) for photo in pairs[0])
    areas = stack_critical_areas([photo for photo, _ in pairs], view_count)
    baseline_areas = stack_critical_areas([photo for _, photo in pairs], view_count)
    max_areas = result.max_area, baseline.max_area
    return estimate_area_ratio(areas, baseline_areas, success_rate, max_areas)


def _classify_ratio(
    result: ObjectResult, baseline: ObjectResult, ratio: AreaRatio
) -> tuple[Change, str]:
    """Return the change and its reason. If no patch was found, `max_area` is a lower bound."""
    assert result.max_area
    assert baseline.max_area
    low, high = ratio.interval
    ratio_summary = (
        f"the area is {ratio.mean:.2f} times the baseline's ({RATIO_CONFIDENCE:.0%} interval "
        f"{low:.2f} to {high:.2f}), where a change must exclude 1 and exceed "
        f"{MIN_AREA_RATIO - 1:.0%}"
    )
    baseline_bound = baseline.area or baseline.max_area
    if result.max_area < AREA_ROUNDING_FACTOR * baseline_bound:
        return "not compared", (
            f"the size limit, {format_area(result.max_area)} of the frame, is below the "
            f"baseline's area of {format_area(baseline_bound)}; raise --max-size"
        )
    if result.area and high < 1 and ratio.mean < 1 / MIN_AREA_RATIO:
        return "weaker", ratio_summary
    if not (baseline.area or result.area):
        return "no real change", "neither audit found a patch"
    if not baseline.area:
        return "not compared", (
            f"the baseline found no patch up to {format_area(baseline.max_area)} of the frame, so "
            "its area is unknown; regenerate it with a larger --max-size"
        )
    if result.attack_fault:
        return "not compared", result.attack_fault
    if low > 1 and ratio.mean > MIN_AREA_RATIO:
        return "stronger", ratio_summary
    if min(ratio.mean, ratio.best) < 1 / SUSPECT_AREA_RATIO:
        return "not compared", (
            f"{ratio_summary}, and the best patch's is {ratio.best:.2f} times; add photos, or try "
            "another --seed"
        )
    return "no real change", ratio_summary
