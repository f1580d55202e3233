"""Running an audit's cases across the launched processes, and writing the audit's files."""

import logging
import math
from collections.abc import Mapping, Sequence
from datetime import date

from PIL import Image

from physpatch.config import VERSION
from physpatch.errors import UserError
from physpatch.formatting import format_duration
from physpatch.io.files import write_atomically
from physpatch.io.images import read_image
from physpatch.io.jobs import Job
from physpatch.io.records import load_audit
from physpatch.patch.scheduling import run_jobs_together
from physpatch.progress import track_progress
from physpatch.reporting.audit import to_junit
from physpatch.reporting.pages import render_page
from physpatch.reporting.tables import build_audit_rows, to_csv
from physpatch.runs.audit.auditor import Auditor
from physpatch.runs.audit.baseline import list_missing_objects
from physpatch.runs.audit.cases import AuditCase
from physpatch.runs.audit.gate import GateCriteria, apply_gate, combine_gates
from physpatch.schemas import audits
from physpatch.schemas.audits import Audit, ObjectResult
from physpatch.schemas.runs import PATCH_FILENAME

log = logging.getLogger(__name__)

THUMBNAIL_SIDE_PX = 160
GROUP_SIZE = 4  # On an accelerator, this many objects share each pass of the model.


def run_audit(auditor: Auditor, cases: Sequence[AuditCase], criteria: GateCriteria) -> Audit:
    """Attack the cases that have no finished run, then write the audit and return it."""
    job = Job(auditor.directory, auditor.config.build_manifest(auditor.model))
    process_group = job.process_group
    results = _inspect_cases(auditor, cases)

    # Every process lists these before any starts to attack, so that all shard the same list.
    auditable_cases = [case for case in cases if results[case].run]
    pending_cases = [
        case for case in auditable_cases if not auditor.has_finished_run(results[case])
    ]
    if pending_cases:
        _log_estimated_duration(auditor, len(pending_cases), process_group.num_processes)
        auditor.load_method()  # An invalid prior must fail before the directory is created.
    max_seconds = auditor.config.optimization.max_seconds
    if max_seconds and auditable_cases:
        max_seconds /= math.ceil(len(auditable_cases) / process_group.num_processes)

    with job.lock():
        shard = job.get_shard(pending_cases)
        # A time limit is for one case at a time, and on the CPU a larger batch saves nothing.
        is_sequential = max_seconds or auditor.model.device.type == "cpu"
        group_size = 1 if is_sequential else GROUP_SIZE
        for start in range(0, len(shard), group_size):
            group = shard[start : start + group_size]
            run_jobs_together(
                [
                    auditor.attack_case(case, results[case], max_seconds, is_grouped=len(group) > 1)
                    for case in group
                ]
            )
            log.info("%d of %d done.", start + len(group), len(shard))
        process_group.wait_for_everyone()
        if process_group.is_main_process:
            _save_audit(_build_audit(auditor, results, criteria))
        process_group.wait_for_everyone()
    return load_audit(auditor.directory)


def _inspect_cases(auditor: Auditor, cases: Sequence[AuditCase]) -> dict[AuditCase, ObjectResult]:
    """Return each case's clean results. Raise `UserError` if there is nothing to report."""
    results = {
        case: auditor.inspect_case(case) for case in track_progress(cases, "Classifying the photos")
    }
    # With a baseline, a loss of clean accuracy is a result even if no object can be attacked.
    if not any(result.run or (auditor.baseline and result.photos) for result in results.values()):
        first_result = results[cases[0]]
        raise UserError(f"No object can be audited.\n{first_result.name}: {first_result.problem}")
    for case, result in results.items():
        if result.problem:
            log.warning("%s cannot be audited. %s", case.name, result.problem)
        else:
            auditor.require_unchanged_photos(case)
    return results


def _log_estimated_duration(auditor: Auditor, case_count: int, process_count: int) -> None:
    seconds = math.ceil(case_count / process_count) * auditor.estimate_seconds_per_case()
    log.info("With no time limit, this will take about %s here.", format_duration(seconds))


def _build_audit(
    auditor: Auditor, clean_results: Mapping[AuditCase, ObjectResult], criteria: GateCriteria
) -> Audit:
    """Return the audit's record, with the objects in ascending order of area."""
    results = [
        apply_gate(auditor.complete_result(result), criteria) for result in clean_results.values()
    ]
    results.sort(key=lambda result: (bool(result.problem), result.area or math.inf))
    baseline = auditor.baseline
    missing_objects = list_missing_objects(results, baseline) if baseline else []
    has_missing_objects = criteria.not_weaker and bool(missing_objects)
    return Audit(
        folder=auditor.directory,
        physpatch_version=VERSION,
        made=date.today(),
        models=auditor.model.identities,
        measure=auditor.config.measure,
        max_area=auditor.config.max_area,
        min_area=criteria.min_area,
        not_weaker=criteria.not_weaker,
        baseline=baseline.models if baseline else None,
        objects=results,
        notes=_collect_audit_notes(results, missing_objects),
        missing_objects=missing_objects or None,
        gate=combine_gates(results, has_missing_objects=has_missing_objects),
    )


def _collect_audit_notes(
    results: Sequence[ObjectResult], missing_objects: Sequence[str]
) -> list[str]:
    """Return the audit's warnings, in descending order of importance."""
    notes = [
        f"{result.title} was not audited. {result.problem}" for result in results if result.problem
    ]
    notes += [
        f"The area of {result.title} may be greatly overestimated: {result.attack_fault}."
        for result in results
        if result.attack_fault
    ]
    if missing_objects:
        notes.append(f"In the baseline, but not in this audit: {', '.join(missing_objects)}.")
    if occluded_titles := [result.title for result in results if result.covers and result.area]:
        notes.append(
            f"On {', '.join(occluded_titles)}, the patch occludes most of the object or the "
            "unmodified artwork also succeeds: that is occlusion, not an adversarial effect."
        )
    if any(result.area is None and not result.problem for result in results):
        notes.append(
            "'None found' does not mean safe: a longer optimisation or other artwork may succeed."
        )
    return notes


def _save_audit(audit: Audit) -> None:
    """Write the audit's files. They are derived from its runs, so existing ones are replaced."""
    report = render_page(
        "audit.html", audit=audit, models=audit.models, patch_thumbnails=_read_thumbnails(audit)
    )
    contents = {
        audits.CSV_FILENAME: to_csv(build_audit_rows(audit)),
        audits.JUNIT_FILENAME: to_junit(audit),
        audits.REPORT_FILENAME: report,
        audits.AUDIT_FILENAME: audit.to_json(),
    }
    for filename, content in contents.items():
        write_atomically(audit.folder / filename, content, replace=True)


def _read_thumbnails(audit: Audit) -> dict[str, Image.Image]:
    """Return a thumbnail of each object's patch, keyed by its run's path."""
    thumbnails = {}
    for result in audit.objects:
        if result.run:
            patch = read_image(audit.folder / result.run / PATCH_FILENAME)
            patch.thumbnail((THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX))
            thumbnails[result.run] = patch
    return thumbnails
