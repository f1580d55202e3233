"""The commands that create or score a patch: `demo`, `optimize`, `refine` and `score`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import physpatch
from physpatch.config import (
    DEFAULT_DEMO_DIRECTORY,
    DEFAULT_OPTIMIZATION,
    DEFAULT_PAPER,
    DEFAULT_SIZE,
    MAX_SHOWN_NOTES,
    MethodName,
)
from physpatch.formatting import to_command_arguments

from . import options
from .options import (
    RANGE_OPTIONS,
    OptionValues,
    add_model_options,
    add_option_group,
)
from .output import (
    call_api,
    format_command,
    print_json,
    print_lines,
    print_notes,
    print_simulated_score,
)

if TYPE_CHECKING:
    from physpatch.schemas.runs import Run

# These limit the `--max-size` that is suggested for a patch with low similarity to its artwork.
MAX_SUGGESTED_SIZE_FACTOR = 2
MAX_SUGGESTED_WIDTH_PER_DIAMETER = 1.5

MaxSeconds = Annotated[
    float | None,
    typer.Option(help="The time limit for the optimisation. It excludes loading and scoring."),
]


def run_demo(
    *,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help=f"A new output directory. [default: {DEFAULT_DEMO_DIRECTORY}]"
        ),
    ] = None,
    seed: options.Seed = DEFAULT_OPTIMIZATION.seed,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Optimise an example patch on bundled images.

    The patch resembles a cat, and makes the model misclassify an espresso as a terrier.

    Example: physpatch demo
    """
    run = call_api(physpatch.demo, out=out, seed=seed, device=device)
    if json:
        print_json(run)
        return
    _print_run(run)
    print_lines(
        "",
        "Next, take five photos of your own object, and run:",
        format_command("optimize", "my-photos", "--art", run.artwork, "--out", "runs/mine"),
    )


@add_model_options
@add_option_group("range_options", RANGE_OPTIONS)
def optimize_patch(
    backgrounds: Annotated[
        list[Path],
        typer.Argument(
            metavar="PHOTOS...",
            help="Photos of the unpatched object, or with --universal a dataset.",
        ),
    ],
    *,
    art: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The reference artwork that the patch must resemble. Its alpha channel is the "
            "shape of the patch. [default: a cat]",
        ),
    ] = None,
    out: options.ResumableDirectory,
    universal: Annotated[
        bool,
        typer.Option(
            "--universal", help="Optimise one patch for all images, each under its own label."
        ),
    ] = False,
    digital: options.Digital = False,
    target: options.Target = None,
    label: options.Label = None,
    mask: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An image that is white where the artwork is editable."),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(help=f"The printed width. [default: the marker's, or {DEFAULT_SIZE}]"),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(help="Search for the smallest width, up to this, that reaches --success."),
    ] = None,
    likeness: options.MinSsim = None,
    wrap: options.Wrap = None,
    paper: options.Paper = DEFAULT_PAPER,
    profile: Annotated[Path | None, options.PROFILE_OPTION] = None,
    success: Annotated[
        float, typer.Option(help="The target attack success rate, at most 1.")
    ] = DEFAULT_OPTIMIZATION.success,
    max_seconds: MaxSeconds = None,
    method: Annotated[
        MethodName, typer.Option(help="Diff-Phys, or the AdvPatch or AdvCam baseline.")
    ] = DEFAULT_OPTIMIZATION.method,
    preset: options.PresetName = DEFAULT_OPTIMIZATION.preset,
    prior: options.Prior = DEFAULT_OPTIMIZATION.prior,
    features: Annotated[
        str | None,
        typer.Option(
            help="The timm model that extracts features for AdvCam's losses. "
            f"[default: {DEFAULT_OPTIMIZATION.features}]"
        ),
    ] = None,
    boxes: options.Boxes = None,
    range_options: OptionValues,
    seed: options.Seed = DEFAULT_OPTIMIZATION.seed,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """Optimise a printable adversarial patch.

    Example: physpatch optimize backgrounds/mug --art cat.png --target toaster --out runs/mug
    """
    run = call_api(
        physpatch.optimize,
        backgrounds=backgrounds,
        art=art,
        universal=universal,
        digital=digital,
        out=out,
        target=target,
        label=label,
        mask=mask,
        size=size,
        max_size=max_size,
        likeness=likeness,
        wrap=wrap,
        paper=paper,
        profile=profile,
        success=success,
        max_seconds=max_seconds,
        method=method,
        preset=preset,
        prior=prior,
        features=features,
        boxes=boxes,
        seed=seed,
        **range_options,
        **model_options,
    )
    if json:
        print_json(run)
        return
    if run.has_low_similarity and not run.is_universal:
        # The first note reports the low SSIM, so it is printed first, with a suggested command.
        print_lines(run.notes[0], _format_size_search_command(run), "")
        _print_run(run, printed_note_count=1)
    else:
        _print_run(run)
    _print_next_step(run, model_options)


@add_model_options
def refine_patch(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run to continue from.")],
    photos: Annotated[
        list[Path], typer.Argument(metavar="PHOTOS...", help="Photos of its printed sticker.")
    ],
    *,
    out: options.ResumableDirectory,
    success: Annotated[
        float | None, typer.Option(help="The target attack success rate. [default: the run's]")
    ] = None,
    likeness: options.MinSsim = None,
    max_seconds: MaxSeconds = None,
    prior: Annotated[
        str | None, typer.Option(help="The diffusion prior. [default: the run's]")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The random seed. [default: the run's]")] = None,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """Re-optimise a patch using photos of its printed sticker.

    Example: physpatch refine runs/mug shots/ --out runs/mug-2
    """
    refined_run = call_api(
        physpatch.refine,
        run=run,
        photos=photos,
        out=out,
        success=success,
        likeness=likeness,
        max_seconds=max_seconds,
        prior=prior,
        seed=seed,
        **model_options,
    )
    if json:
        print_json(refined_run)
        return
    _print_run(refined_run)
    _print_next_step(refined_run, model_options)


@add_model_options
@add_option_group("range_options", RANGE_OPTIONS)
def score_patch(
    run: Annotated[
        Path,
        typer.Argument(metavar="RUN_OR_IMAGE", help="A run, or any image to use as the patch."),
    ],
    *,
    on: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PHOTOS",
            help="Other photos of the object or, for an image or a universal run, a dataset. It "
            "takes every path that follows it.",
        ),
    ] = None,
    boxes: options.Boxes = None,
    label: options.Label = None,
    target: options.Target = None,
    digital: options.Digital = False,
    range_options: OptionValues,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new directory for the JSON and HTML report."),
    ] = None,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """Score a saved patch in simulation. The model and the photos may differ from the run's.

    Example: physpatch score runs/mug --model resnet18.a1_in1k
    """
    result = call_api(
        physpatch.score,
        run=run,
        on=on,
        boxes=boxes,
        label=label,
        target=target,
        digital=digital,
        out=out,
        **range_options,
        **model_options,
    )
    if json:
        print_json(result)
        return
    from physpatch.reporting.headlines import build_score_headline

    print_lines(
        build_score_headline(result).sentence, "", f"Simulated success ({result.aim.summary}):"
    )
    print_simulated_score(result)
    print_notes(result.notes)
    if out:
        print_lines(f"Report: {out / 'report.html'}")


def _print_run(run: "Run", printed_note_count: int = 0) -> None:
    """Print the summary of `run`, omitting its first `printed_note_count` notes."""
    from physpatch.reporting.headlines import build_run_headline, describe_defence

    print_lines(build_run_headline(run).sentence)
    if defence_description := describe_defence(run):
        print_lines(defence_description)
    model_names = ", ".join(model.name for model in run.models)
    print_lines("", f"Simulated success against {model_names} ({run.aim.summary}):")
    print_simulated_score(run)
    print_notes(run.notes[printed_note_count:], MAX_SHOWN_NOTES - printed_note_count)
    similarity = run.likeness.summary
    if run.previous_likeness:
        similarity += f" (previous patch: {run.previous_likeness.summary})"
    print_lines(f"Similarity to the artwork: {similarity}", "")
    print_lines(f"Sticker: {run.pdf}", f"Report:  {run.report}")


def _print_next_step(run: "Run", model_options: OptionValues) -> None:
    from physpatch.reporting.headlines import build_run_headline, is_worth_printing

    if run.settings.transforms.digital or not is_worth_printing(run):
        print_lines("", build_run_headline(run).next_step.replace("`", ""))
        return
    # Only a hub model can always be reloaded from the run, so repeat a local model's options.
    has_local_model = any(model.kind != "hub" for model in run.models)
    model_arguments = to_command_arguments(model_options) if has_local_model else []
    if run.aim.label is None and (run.aim.target is None or run.aim.hides):
        model_arguments += ["--label", "CLASS"]
    output_directory = run.folder / "real"
    print_lines(
        "",
        "Print the PDF at 100% scale, attach the sticker to the object, take new photos, and run:",
        format_command(
            "evaluate", "my-shots", "--run", run.folder, *model_arguments, "--out", output_directory
        ),
    )


def _format_size_search_command(run: "Run") -> str:
    """Return the current command line with `--max-size` added and a new output directory."""
    return format_command(
        *_remove_out_option(sys.argv[1:]),
        *("--max-size", f"{int(_compute_suggested_max_width_mm(run))}mm"),
        *("--out", f"{run.folder}-larger"),
    )


def _compute_suggested_max_width_mm(run: "Run") -> float:
    """Return the largest patch width that fits the photo, the page and any cylinder."""
    from PIL import Image

    from physpatch.printing.layout import compute_max_width_mm

    settings = run.settings
    with Image.open(run.artwork) as artwork:
        aspect = artwork.height / artwork.width
    _, max_scale = settings.transforms.scale
    limits_mm = [
        settings.size_mm * min(MAX_SUGGESTED_SIZE_FACTOR, 1 / max_scale),
        compute_max_width_mm(aspect, settings.paper),
    ]
    if settings.wrap_mm:
        limits_mm.append(MAX_SUGGESTED_WIDTH_PER_DIAMETER * settings.wrap_mm)
    return min(limits_mm)


def _remove_out_option(arguments: list[str]) -> list[str]:
    """Return `arguments` without any `--out DIR` or `--out=DIR`."""
    remaining = []
    iterator = iter(arguments)
    for argument in iterator:
        if argument == "--out":
            next(iterator, None)
        elif not argument.startswith("--out="):
            remaining.append(argument)
    return remaining
