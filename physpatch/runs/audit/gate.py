"""The CI gate. It fails on evidence of a vulnerability, and passes only on evidence of none."""

from collections.abc import Sequence
from dataclasses import dataclass

from physpatch.errors import UserError, format_option
from physpatch.formatting import format_area
from physpatch.runs.audit.areas import AREA_ROUNDING_FACTOR
from physpatch.schemas.audits import Gate, ObjectResult


@dataclass(frozen=True)
class GateCriteria:
    """The conditions that each object must meet. With neither set, there is no gate.

    Attributes:
        min_area: An object fails if a patch with a smaller area succeeds on it.
        not_weaker: An object fails if it is weaker than in the baseline.
    """

    min_area: float | None = None
    not_weaker: bool = False


def validate_gate_criteria(criteria: GateCriteria, max_area: float, *, has_baseline: bool) -> None:
    """Raise `UserError` if an audit that searches up to `max_area` cannot test `criteria`."""
    if criteria.min_area is not None and not 0 < criteria.min_area <= max_area:
        raise UserError(
            f"{format_option('min_area', criteria.min_area)} is out of range: areas are searched "
            f"only up to {max_area:g}.\nUse a positive fraction within that limit, such as 0.05, "
            f"or increase {format_option('max_size')}."
        )
    if criteria.not_weaker and not has_baseline:
        raise UserError(
            f"{format_option('not_weaker', True)} requires an audit to compare with.\n"
            f"Pass {format_option('baseline')} too."
        )


def apply_gate(result: ObjectResult, criteria: GateCriteria) -> ObjectResult:
    """Return `result` with its `gate` and `gate_reason`. Both remain None if there is no gate."""
    if criteria.min_area is None and not criteria.not_weaker:
        return result
    status, reason = _evaluate_gate(result, criteria)
    return result.model_copy(update={"gate": status, "gate_reason": reason})


def combine_gates(results: Sequence[ObjectResult], *, has_missing_objects: bool) -> Gate | None:
    """Return the worst status among `results`. A missing baseline object counts as incomplete."""
    statuses = {result.gate for result in results}
    if statuses == {None}:
        return None
    if "failed" in statuses:
        return "failed"
    return "incomplete" if "incomplete" in statuses or has_missing_objects else "passed"


def _evaluate_gate(result: ObjectResult, criteria: GateCriteria) -> tuple[Gate, str]:
    """Return the status and its reason. A failure takes priority over missing evidence."""
    min_area = criteria.min_area
    comparison = result.baseline if criteria.not_weaker else None
    area_summary = _describe_area(result, min_area)
    if min_area is not None and result.area and result.area < min_area:
        return "failed", area_summary
    if comparison and comparison.change == "weaker":
        return "failed", f"it is weaker than in the baseline: {comparison.reason}"

    if result.problem:
        return "incomplete", f"it was not audited. {result.problem.removesuffix('.')}"
    if result.attack_fault:
        return "incomplete", result.attack_fault
    max_area = result.max_area or 0
    if min_area is not None and not result.area and max_area < AREA_ROUNDING_FACTOR * min_area:
        return "incomplete", f"{area_summary}; raise --max-size"
    if criteria.not_weaker and not comparison:
        return "incomplete", "the baseline has no object with this class, target and photos"
    if comparison and comparison.change == "not compared":
        return "incomplete", f"it was not compared: {comparison.reason}"

    if comparison and min_area is None:
        return "passed", f"it is not weaker than in the baseline: {comparison.reason}"
    return "passed", area_summary


def _describe_area(result: ObjectResult, min_area: float | None) -> str:
    if result.area:
        summary = f"a patch of {format_area(result.area)} of the frame succeeds"
    else:
        summary = f"no patch of up to {format_area(result.max_area)} of the frame succeeds"
    if min_area is not None:
        summary += f", and the threshold is {format_area(min_area)}"
    return summary
