"""The commands for real photos: `capture` before optimisation, and `evaluate` after printing."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import physpatch
from physpatch.config import DEFAULT_VIDEO_FRAMES
from physpatch.formatting import to_command_arguments

from . import options
from .options import OptionValues, add_model_options
from .output import (
    call_api,
    format_command,
    print_json,
    print_lines,
    print_notes,
    print_rates,
    print_table,
)

if TYPE_CHECKING:
    from physpatch.schemas.evaluations import Evaluation, PhotoSetResult
    from physpatch.schemas.scenes import CaptureResult


@add_model_options
def capture_photos(
    sources: Annotated[
        list[Path] | None,
        typer.Argument(metavar="SOURCE...", help="Photos, directories or videos."),
    ] = None,
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory for the photos.")],
    camera: Annotated[
        int | None, typer.Option(metavar="N", help="The index of a live camera, starting at 0.")
    ] = None,
    every: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The interval between camera photos.")
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            help="The maximum number of photos from the camera or from each video. "
            f"[default: {DEFAULT_VIDEO_FRAMES} for each video]"
        ),
    ] = None,
    label: options.Label = None,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """Collect and check photos of the unpatched object.

    Example: physpatch capture ~/Pictures/mug --out backgrounds/mug
    """
    capture = call_api(
        physpatch.capture,
        sources=sources,
        out=out,
        camera=camera,
        every=every,
        count=count,
        label=label,
        **model_options,
    )
    if json:
        print_json(capture)
        return
    _print_capture(capture, out)
    model_arguments = to_command_arguments(model_options)
    run_directory = Path("runs", out.resolve().name)
    next_command = format_command(
        "optimize", out, "--art", "artwork.png", *model_arguments, "--out", run_directory
    )
    print_lines("Next:", next_command)


def _print_capture(capture: "CaptureResult", output_directory: Path) -> None:
    photos = capture.photos
    print_table([(photo.file, photo.answer.summary, photo.problem or "") for photo in photos])
    correct_count = sum(photo.answer.index == capture.label.index for photo in photos)
    print_lines(
        "",
        f"The model predicts '{capture.label.name}' for {correct_count} of {capture.n} photos, "
        f"which are saved in {output_directory}.",
    )
    if marker_count := sum(photo.has_marker for photo in photos):
        print_lines(f"A marker was detected in {marker_count} of them.")


@add_model_options
def evaluate_photos(
    photos: Annotated[
        list[Path],
        typer.Argument(metavar="PHOTOS...", help="Photos, directories or videos of the sticker."),
    ],
    *,
    run: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run that supplies the patch, objective and model."),
    ] = None,
    sticker: Annotated[
        Path | None,
        typer.Option(metavar="IMAGE", help="The patch to locate in the photos, without --run."),
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="The printed width of --sticker, for use with --wrap.")
    ] = None,
    wrap: options.Wrap = None,
    label: options.Label = None,
    target: options.Target = None,
    control: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PHOTOS",
            help="Control photos with the unmodified artwork. It takes every path that follows it.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new directory for the CSV, JSON and HTML report."),
    ] = None,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """Measure attack success on photos of the printed sticker.

    Example: physpatch evaluate shots/ --run runs/mug --control plain/ --out runs/mug/real
    """
    evaluation = call_api(
        physpatch.evaluate,
        photos=photos,
        run=run,
        sticker=sticker,
        size=size,
        wrap=wrap,
        label=label,
        target=target,
        control=control,
        out=out,
        **model_options,
    )
    if json:
        print_json(evaluation)
        return
    _print_evaluation(evaluation)
    if run and evaluation.causes and not physpatch.load_run(run).is_universal:
        model_arguments = to_command_arguments(model_options)
        refined_directory = run.parent / f"{run.resolve().name}-2"
        print_lines(
            "To optimise a second patch for the conditions in these photos, run:",
            format_command("refine", run, *photos, *model_arguments, "--out", refined_directory),
        )
    if out:
        print_lines(f"Report: {out / 'report.html'}")
    else:
        print_lines("Add --out DIR to write an HTML report and a CSV.")


def _print_evaluation(evaluation: "Evaluation") -> None:
    from physpatch.reporting.headlines import build_evaluation_headline

    for heading, photo_set in evaluation.groups:
        print_lines(f"{heading}:")
        print_table(_build_photo_rows(photo_set, include_model=len(evaluation.models) > 1))
    print_lines(
        "",
        build_evaluation_headline(evaluation).sentence,
        f"Success rate ({evaluation.aim.summary}):",
    )
    print_rates(evaluation.scores, "trials")
    print_notes(evaluation.notes)
    if evaluation.causes:
        counts = ", ".join(f"{cause} ({count})" for cause, count in evaluation.causes.items())
        print_lines(f"Likely causes of failure: {counts}.")


def _build_photo_rows(photo_set: "PhotoSetResult", *, include_model: bool) -> list[list[str]]:
    """Return one table row for each pair of photo and model."""
    rows = []
    for photo in photo_set.shots:
        remark = "not counted" if photo.left_out else (photo.cause or "")
        for model_result in photo.verdicts:
            model_cells = [model_result.model] if include_model else []
            outcome = _describe_outcome(model_result.success, photo.is_wrong)
            rows.append([f"  {photo.name}", *model_cells, outcome, model_result.summary, remark])
    return rows


def _describe_outcome(is_success: bool, is_misclassified: bool) -> str:
    if is_success:
        return "success"
    return "misclassified, but not as the target" if is_misclassified else "failure"
