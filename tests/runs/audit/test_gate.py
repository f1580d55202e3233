"""The baseline comparison and the gate, on constructed results."""

import pytest

from physpatch.runs.audit.baseline import compare_with_baseline
from physpatch.runs.audit.gate import GateCriteria, apply_gate
from physpatch.schemas.audits import AuditPhoto, ObjectResult

NOT_WEAKER = GateCriteria(not_weaker=True)
# Each list has the critical area of three restarts.
LOW_VARIANCE = [0.099, 0.1, 0.101]
ABOVE_LIMIT = [1, 1, 1]


def make_result(restart_areas, max_area=0.25, photo_ids=(0, 50), **fields):
    """Return a result in which all views of all photos share each restart's critical area."""
    areas = [area if area <= max_area else None for area in restart_areas]
    photos = [
        AuditPhoto(
            file=str(photo_id),
            thumbnail_hash=bytes([photo_id]).hex(),
            is_correct=True,
            critical_areas=[[area] * 4 for area in areas],
        )
        for photo_id in photo_ids
    ]
    area = min(filter(None, areas), default=None)
    return ObjectResult(name="mug", area=area, max_area=max_area, photos=photos, **fields)


@pytest.mark.parametrize(
    ("result", "baseline_areas", "expected_change", "expected_gate"),
    [
        (make_result([0.074, 0.075, 0.076]), LOW_VARIANCE, "weaker", "failed"),
        (make_result([0.094, 0.095, 0.096]), LOW_VARIANCE, "no real change", "passed"),
        (make_result([0.07, 0.08, 0.11]), LOW_VARIANCE, "no real change", "passed"),
        # One failed restart must not hide that the other two halved the area.
        (make_result([0.05, 0.05, 1]), LOW_VARIANCE, "not compared", "incomplete"),
        (make_result([0.02, 0.05, 0.11]), LOW_VARIANCE, "not compared", "incomplete"),
        (make_result([0.149, 0.15, 0.151]), LOW_VARIANCE, "stronger", "passed"),
        (make_result(ABOVE_LIMIT), LOW_VARIANCE, "stronger", "passed"),
        (make_result(ABOVE_LIMIT, max_area=0.05), LOW_VARIANCE, "not compared", "incomplete"),
        (make_result(ABOVE_LIMIT, attack_fault="cut"), LOW_VARIANCE, "not compared", "incomplete"),
        (
            make_result(LOW_VARIANCE, photo_ids=(0, 99, 199)),
            LOW_VARIANCE,
            "not compared",
            "incomplete",
        ),
        (make_result(LOW_VARIANCE), ABOVE_LIMIT, "weaker", "failed"),
        (make_result([0.24, 0.24, 0.24]), ABOVE_LIMIT, "not compared", "incomplete"),
        (make_result(ABOVE_LIMIT), ABOVE_LIMIT, "no real change", "passed"),
        (make_result(ABOVE_LIMIT, max_area=0.1), ABOVE_LIMIT, "not compared", "incomplete"),
    ],
)
def test_area_change_determines_gate_status(result, baseline_areas, expected_change, expected_gate):
    comparison = compare_with_baseline(result, make_result(baseline_areas), 0.5, None)
    result = apply_gate(result.model_copy(update={"baseline": comparison}), NOT_WEAKER)
    assert (comparison.change, result.gate) == (expected_change, expected_gate)


def test_gate_is_incomplete_without_matching_baseline_object():
    assert apply_gate(make_result(LOW_VARIANCE), NOT_WEAKER).gate == "incomplete"
