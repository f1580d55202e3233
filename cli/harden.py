"""The `harden` and `augment` commands."""

from pathlib import Path
from typing import Annotated

import typer

import physpatch
from physpatch.config import DEFAULT_HARDENING, DEFAULT_OPTIMIZATION, Range

from . import options
from .options import OptionValues, add_model_options
from .output import call_api, is_main_process, print_json, print_lines, print_notes, print_table


@add_model_options
def harden_model(
    train: Annotated[list[Path], typer.Argument(metavar="TRAIN...", help="A labelled dataset.")],
    *,
    validation: Annotated[
        Path,
        typer.Option(
            metavar="DATASET", help="Other labelled images, for the accuracy and the attacks."
        ),
    ],
    out: options.ResumableDirectory,
    scale: Annotated[
        Range,
        typer.Option(
            metavar="MIN MAX", help="Patch width, as a fraction of the input's short side."
        ),
    ] = DEFAULT_HARDENING.scale,
    epochs: Annotated[
        int, typer.Option(help="The number of passes over the training images.")
    ] = DEFAULT_HARDENING.epochs,
    max_accuracy_drop: Annotated[
        float, typer.Option(help="The limit on the loss of clean accuracy. 0.02 is two points.")
    ] = DEFAULT_HARDENING.max_accuracy_drop,
    learning_rate: Annotated[
        float | None, typer.Option(help="AdamW's peak rate. [default: from the network's size]")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(help="The clean images in each step of each process. [default: 8 to 32]"),
    ] = None,
    seed: options.Seed = DEFAULT_HARDENING.seed,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """Fine-tune a classifier against adversarial patches.

    Example: physpatch harden train/ --validation val/ --model net.py:load --out hardened
    """
    result = call_api(
        physpatch.harden,
        train=train,
        validation=validation,
        out=out,
        scale=scale,
        epochs=epochs,
        max_accuracy_drop=max_accuracy_drop,
        learning_rate=learning_rate,
        batch_size=batch_size,
        seed=seed,
        **model_options,
    )
    if not is_main_process():
        return
    if json:
        print_json(result)
        return
    from physpatch.formatting import format_area
    from physpatch.reporting.hardening import build_hardening_headline

    print_lines(
        build_hardening_headline(result).sentence, "", "Simulated success of fresh attacks:"
    )
    rows = [
        (
            f"  {format_area(point.area)}",
            point.before.brief,
            point.after.brief,
            point.transferred.brief,
        )
        for point in result.curve
    ]
    print_table([("  Area", "Before", "After", "After, transferred"), *rows])
    print_lines(*(f"{heading}: {value}" for heading, value in result.list_display_rows()))
    print_notes(result.notes)
    print_lines("", f"Weights: {result.weights}", f"Report:  {result.report}", "")
    print_lines("To confirm it on photos of your objects, run:")
    print_lines(*(f"  {command}" for command in result.audit_commands))


def augment_dataset(
    images: Annotated[list[Path], typer.Argument(metavar="IMAGES...", help="A labelled dataset.")],
    *,
    stickers: Annotated[
        list[Path],
        typer.Option(
            metavar="RUN_OR_AUDIT",
            help="Runs or audits that supply the patches. It takes every path that follows it.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new output directory.")],
    copies: Annotated[
        int,
        typer.Option(
            help="The number of copies of each image with a patch, and with unmodified artwork."
        ),
    ] = 1,
    seed: options.Seed = DEFAULT_OPTIMIZATION.seed,
    json: options.Json = False,
) -> None:
    """Write a training set with occlusion augmentation.

    Example: physpatch augment train/ --stickers audits/v1 --out train-stickers
    """
    result = call_api(
        physpatch.augment, images=images, stickers=stickers, out=out, copies=copies, seed=seed
    )
    if json:
        print_json(result)
        return
    for unreadable in result.unreadable:
        print_lines(f"Note: skipped {unreadable.file}. {unreadable.error}")
    print_lines(
        f"Wrote {result.written} images, from {result.images} source images, to {out}.",
        "This is occlusion augmentation. To resist new patches, use physpatch harden.",
    )
