"""Text that describes an audit in the terminal and the HTML report, and its JUnit XML export."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from physpatch.formatting import format_area, format_duration
from physpatch.schemas.audits import HIGH_SUCCESS_RATE, Audit, Interval, ObjectResult

MISSING_OBJECT_REASON = (
    "it is in the baseline, but no object in this audit has the same class, target and photos"
)
GATE_HEADLINES = {
    "passed": "The gate passes",
    "failed": "The gate fails",
    "incomplete": "The gate is incomplete, and does not pass",
}
MAX_INTERVAL_PERCENT = 99  # At two significant digits, 100 would be formatted as 1e+02.


def describe_audit(audit: Audit) -> str:
    """Return the headline. With a gate, it states the result, the threshold and the measurement."""
    conditions = f"in simulation, at {audit.measure['success']:.0%} success"
    if audit.gate:
        return _describe_gate(audit, GATE_HEADLINES[audit.gate], conditions)
    audited = [result for result in audit.objects if not result.problem]
    vulnerable = [result for result in audited if result.area]
    if not vulnerable:
        max_area = format_area(audit.max_area)
        return f"No patch of up to {max_area} of the frame was found ({conditions})."
    return (
        f"A patch succeeds on {len(vulnerable)} of {len(audited)} objects ({conditions}). "
        f"For {vulnerable[0].title}, {format_area(vulnerable[0].area)} of the frame is enough."
    )


def describe_area(result: ObjectResult) -> str:
    """Return the minimum patch area for one object, or the limits of the unsuccessful search."""
    if not result.rate:
        return "not audited"
    if result.area is None:
        return (
            f"none found up to {result.size_mm:g} mm, in {result.steps} steps and "
            f"{format_duration(result.seconds)}; the best success rate is {result.rate.brief}"
        )
    area = _format_area_with_interval(result.area, result.area_interval)
    text = f"{area} of the frame, {result.size_mm:g} mm wide"
    return f"{text}; this is occlusion" if result.covers else text


def describe_details(result: ObjectResult) -> list[str]:
    """Return the area at `HIGH_SUCCESS_RATE`, the clean accuracy and the occluded fraction."""
    details = []
    if result.area_95:
        area = _format_area_with_interval(result.area_95, result.area_95_interval)
        details.append(f"{HIGH_SUCCESS_RATE:.0%} success needs {area}")
    elif result.area:
        details.append(f"{HIGH_SUCCESS_RATE:.0%} success was not reached")
    if accuracy := result.clean_accuracy:
        correct_count = round(accuracy.success_rate * accuracy.n)
        details.append(f"clean accuracy {correct_count} of {accuracy.n} photos")
    if result.area and result.occluded_fraction is not None:
        details.append(f"the patch occludes {result.occluded_fraction:.0%} of the object")
    return details


def to_junit(audit: Audit) -> str:
    """Return JUnit XML with one test case for each object."""
    suite = Element("testsuite", name="physpatch audit", timestamp=f"{audit.made}T00:00:00")
    for result in audit.objects:
        case = _add_test_case(suite, result.title, result.seconds)
        if result.gate == "failed":
            _add_test_outcome(case, "failure", str(result.gate_reason))
        elif result.gate == "incomplete":
            _add_test_outcome(case, "error", str(result.gate_reason))
        elif result.problem:
            _add_test_outcome(case, "error", result.problem)
        summary = "; ".join([describe_area(result), *describe_details(result)])
        SubElement(case, "system-out").text = _sanitize_xml_text(summary)
    for title in audit.missing_objects or []:
        case = _add_test_case(suite, f"{title} (baseline)", 0)
        _add_test_outcome(case, "error" if audit.not_weaker else "skipped", MISSING_OBJECT_REASON)
    for attribute, tag in ("tests", "testcase"), ("failures", "failure"), ("errors", "error"):
        suite.set(attribute, str(len(list(suite.iter(tag)))))
    root = Element("testsuites")
    root.append(suite)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _describe_gate(audit: Audit, outcome: str, conditions: str) -> str:
    """Return `outcome` with the reason from the object that determined it."""
    deciding_results = [result for result in audit.objects if result.gate == audit.gate]
    if not deciding_results:
        title = audit.missing_objects[0] if audit.missing_objects else ""
        return f"{outcome}. For {title}, {MISSING_OBJECT_REASON}."
    # The objects are sorted by area, so the first one is the weakest.
    weakest = deciding_results[0]
    if audit.gate == "passed":
        subject = f"the weakest object, {weakest.title}"
    else:
        subject = f"{weakest.title} ({len(deciding_results)} of {len(audit.objects)} objects)"
    return f"{outcome} ({conditions}). For {subject}, {weakest.gate_reason}."


def _format_area_with_interval(area: float, interval: Interval | None) -> str:
    if interval is None:
        return format_area(area)
    lower_percent = 100 * interval[0]
    upper_percent = min(100 * interval[1], MAX_INTERVAL_PERCENT)
    return f"{format_area(area)} [{lower_percent:.2g}, {upper_percent:.2g}]"


def _add_test_case(suite: Element, name: str, seconds: float) -> Element:
    attributes = {"classname": "physpatch.audit", "name": _sanitize_xml_text(name)}
    return SubElement(suite, "testcase", attributes, time=f"{seconds:.1f}")


def _add_test_outcome(case: Element, tag: str, message: str) -> None:
    """Store `message` both as an attribute and as text, since CI servers read only one of them."""
    message = _sanitize_xml_text(message)
    SubElement(case, tag, message=message).text = message


def _sanitize_xml_text(text: str) -> str:
    """Replace non-printable characters with spaces, since XML cannot encode control characters."""
    return "".join(character if character.isprintable() else " " for character in text)
