"""The `print` command, and the `calibrate` commands for the printer, camera and placement."""

from pathlib import Path
from typing import Annotated

import typer

import physpatch
from physpatch.config import DEFAULT_PAPER, DEFAULT_SIZE, PaperSize

from . import options
from .output import print_json, print_lines, print_table, print_written_file

OutputPdf = Annotated[Path, typer.Option(metavar="FILE", help="The PDF to write.")]


def write_sticker_sheet(
    source: Annotated[
        Path, typer.Argument(metavar="RUN_OR_IMAGE", help="A run directory, or any image.")
    ],
    *,
    out: OutputPdf,
    size: Annotated[
        str | None, typer.Option(help=f"The printed width. [default: the run's, or {DEFAULT_SIZE}]")
    ] = None,
    paper: Annotated[
        PaperSize | None,
        typer.Option(help=f"The page size. [default: the run's, or {DEFAULT_PAPER}]"),
    ] = None,
    copies: Annotated[int, typer.Option(help="The number of copies of each sticker.")] = 1,
    control: Annotated[
        bool, typer.Option("--control", help="Add the run's unmodified artwork as a control.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Write a true-size PDF, with a cut line and a ruler.

    Example: physpatch print runs/mug --size 60mm --copies 3 --control --out sheet.pdf
    """
    pdf = physpatch.print_sticker(
        source, out=out, size=size, paper=paper, copies=copies, control=control
    )
    print_written_file(pdf, "Print it at 100% scale, and check the ruler.", as_json=json)


def write_color_chart(
    *, out: OutputPdf, paper: options.Paper = DEFAULT_PAPER, json: options.Json = False
) -> None:
    """Write the colour calibration chart as a PDF.

    Example: physpatch calibrate chart --paper letter --out chart.pdf
    """
    pdf = physpatch.print_chart(out=out, paper=paper)
    hint = "Print it with the settings that you use for stickers, and photograph it three times."
    print_written_file(pdf, hint, as_json=json)


def fit_printer_profile(
    photos: Annotated[
        list[Path], typer.Argument(metavar="PHOTOS...", help="Photos of the printed chart.")
    ],
    *,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The JSON profile to write.")],
    json: options.Json = False,
) -> None:
    """Fit a printer profile to photos of the chart.

    Example: physpatch calibrate fit chart-photos/ --out calibration/office.json
    """
    profile = physpatch.calibrate(photos, out=out)
    if json:
        print_json(profile)
        return
    assert profile.fit
    print_table(
        [
            (photo.file, f"excluded: {photo.problem}" if photo.problem else "used")
            for photo in profile.fit.photos
        ]
    )
    print_lines(
        "",
        f"Mean colour error (CIEDE2000) on held-out cells: {profile.fit.mean_error:.1f} "
        f"({profile.fit.mean_error_unprofiled:.1f} without the profile).",
        f"Profile: {out}. Pass it to optimize as --profile.",
        f"Report:  {out.with_suffix('.html')}",
    )


def preview_print(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="Artwork, or a patch.")],
    *,
    profile: Annotated[Path, options.PROFILE_OPTION],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The PNG to write.")],
    size: Annotated[
        str | None, typer.Option(help="The printed width. If it is set, blur is simulated too.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Simulate printing and photographing an image.

    Example: physpatch calibrate preview cat.png --profile calibration/office.json --out preview.png
    """
    png = physpatch.preview(image, profile=profile, out=out, size=size)
    print_written_file(png, "Its colours are relative to the white of the paper.", as_json=json)


def write_placement_marker(
    *,
    out: OutputPdf,
    size: Annotated[str, typer.Option(help="The printed width of the sticker.")] = DEFAULT_SIZE,
    art: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The reference artwork. The marker is sized to fit under it."
        ),
    ] = None,
    paper: options.Paper = DEFAULT_PAPER,
    json: options.Json = False,
) -> None:
    """Write a fiducial marker for the sticker's position.

    Example: physpatch calibrate marker --size 80mm --out marker.pdf
    """
    pdf = physpatch.print_marker(out=out, size=size, art=art, paper=paper)
    hint = "Attach it where the sticker's centre will be, and photograph the object for optimize."
    print_written_file(pdf, hint, as_json=json)
