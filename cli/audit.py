"""The `audit` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import physpatch
from physpatch.config import (
    DEFAULT_AUDIT_SUCCESS,
    DEFAULT_MAX_SIZE,
    DEFAULT_OPTIMIZATION,
    DEFAULT_PAPER,
    DEFAULT_SIZE,
)

from . import options
from .options import RANGE_OPTIONS, OptionValues, add_model_options, add_option_group
from .output import call_api, is_main_process, print_json, print_lines, print_notes

if TYPE_CHECKING:
    from physpatch.schemas.audits import Audit, ObjectResult

GATE_EXIT_CODES = {"failed": 3, "incomplete": 1}


@add_model_options
@add_option_group("range_options", {name: RANGE_OPTIONS[name] for name in ("scale", "region")})
def audit_objects(
    objects: Annotated[
        Path,
        typer.Argument(
            help="A directory with a subdirectory of photos for each object, named by its class."
        ),
    ],
    *,
    out: options.ResumableDirectory,
    art: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The reference artwork that each patch must resemble. [default: a cat]",
        ),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS", help="A target class. Repeatable. [default: untargeted]"),
    ] = None,
    min_area: Annotated[
        float | None,
        typer.Option(
            help="Exit with 3 if a patch succeeds with less than this fraction of the image "
            "area, such as 0.05."
        ),
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="AUDIT", help="An earlier audit to compare with.")
    ] = None,
    not_weaker: Annotated[
        bool,
        typer.Option(
            "--not-weaker",
            help="Exit with 3 if a minimum patch area or a clean accuracy is lower than in "
            "--baseline.",
        ),
    ] = False,
    size: Annotated[
        str, typer.Option(help="The printed width that corresponds to --scale.")
    ] = DEFAULT_SIZE,
    max_size: Annotated[
        str, typer.Option(help="The maximum printed width to search.")
    ] = DEFAULT_MAX_SIZE,
    likeness: options.MinSsim = None,
    success: Annotated[
        float, typer.Option(help="The attack success rate at which patch areas are measured.")
    ] = DEFAULT_AUDIT_SUCCESS,
    max_seconds: Annotated[
        float | None,
        typer.Option(
            help="The time limit for all optimisation. A time-limited attack cannot pass the gate."
        ),
    ] = None,
    boxes: options.Boxes = None,
    range_options: OptionValues,
    profile: Annotated[Path | None, options.PROFILE_OPTION] = None,
    paper: options.Paper = DEFAULT_PAPER,
    prior: options.Prior = DEFAULT_OPTIMIZATION.prior,
    seed: options.Seed = DEFAULT_OPTIMIZATION.seed,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """Find the smallest adversarial patch for each object.

    Example: physpatch audit objects/ --min-area 0.05 --out audits/v1
    """
    audit = call_api(
        physpatch.audit,
        objects=objects,
        out=out,
        art=art,
        target=target,
        min_area=min_area,
        baseline=baseline,
        not_weaker=not_weaker,
        size=size,
        max_size=max_size,
        likeness=likeness,
        success=success,
        max_seconds=max_seconds,
        boxes=boxes,
        profile=profile,
        paper=paper,
        prior=prior,
        seed=seed,
        **range_options,
        **model_options,
    )
    if not is_main_process():
        return
    if json:
        print_json(audit)
    else:
        _print_audit(audit)
    raise typer.Exit(GATE_EXIT_CODES.get(audit.gate or "", 0))


def _print_audit(audit: "Audit") -> None:
    from physpatch.reporting.audit import describe_area, describe_audit

    print_lines(describe_audit(audit), "")
    for result in audit.objects:
        print_lines(f"{result.title}: {describe_area(result)}")
        print_lines(*(f"  {line}" for line in _format_object_details(result)))
    print_notes(audit.notes)
    print_lines("", f"Report: {audit.report}")


def _format_object_details(result: "ObjectResult") -> list[str]:
    """Return the lines for an object's details, its baseline comparison and its gate status."""
    from physpatch.formatting import format_area
    from physpatch.reporting.audit import describe_details

    details = describe_details(result)
    if result.taken_for:
        details.append(f"misclassified as {result.taken_for.name}")
    lines = ["; ".join(details)] if details else []
    if baseline := result.baseline:
        lines.append(f"{baseline.change} (was {format_area(baseline.area)}): {baseline.reason}")
    if result.gate in GATE_EXIT_CODES:
        lines.append(f"gate {result.gate}: {result.gate_reason}")
    return lines
