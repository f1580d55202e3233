"""`print`, `calibrate chart` and `calibrate marker`: the commands that write true-to-size PDFs."""

from pathlib import Path

from physpatch.config import DEFAULT_PAPER, DEFAULT_SIZE, PaperSize
from physpatch.errors import UserError, format_option
from physpatch.io.files import PathLike, require_new_file, write_atomically
from physpatch.io.global_state import isolate_global_state
from physpatch.io.images import read_image
from physpatch.io.records import resolve_run_or_image
from physpatch.io.sources import ImageInput, resolve_source
from physpatch.printing.chart import render_chart_pdf
from physpatch.printing.marker import Marker
from physpatch.printing.sheet import render_sticker_pdf
from physpatch.schemas.runs import Run
from physpatch.units import parse_size_mm

MAX_COPIES = 1000


@isolate_global_state
def print_sticker(
    source: ImageInput | Run,
    *,
    out: PathLike,
    size: str | float | None = None,
    paper: PaperSize | None = None,
    copies: int = 1,
    control: bool = False,
) -> Path:
    """Write a run's patch, or any image, as a true-to-size PDF.

    Args:
        source: A run, its directory, or an image.
        out: The PDF file to write.
        size: The printed width. For a run, the default is the run's.
        paper: "a4" or "letter". For a run, the default is the run's.
        copies: The number of copies of each sticker.
        control: Whether to add as many copies of the run's unmodified artwork.

    Example:
        >>> physpatch.print_sticker("runs/mug", control=True, out="sheet.pdf")
    """
    output_path = require_new_file(out, ".pdf")
    if not 1 <= copies <= MAX_COPIES:
        raise UserError(
            f"{format_option('copies', copies)} is out of range.\nUse 1 to {MAX_COPIES}."
        )
    run_or_image = resolve_run_or_image(source, "source")
    if isinstance(run_or_image, Run):
        run = run_or_image
        stickers = [("patch", read_image(run.patch))]
        if control:
            stickers.append(("control", read_image(run.artwork)))
        title = run.title
        size = run.settings.size_mm if size is None else size
        paper = paper or run.settings.paper
    elif control:
        raise UserError(
            f"{format_option('control', True)} prints a run's unmodified artwork, but "
            f"{run_or_image} is not a run.\nPass a run directory."
        )
    else:
        stickers = [("", read_image(run_or_image))]
        title = ""
    width_mm = parse_size_mm(DEFAULT_SIZE if size is None else size)
    pdf = render_sticker_pdf(stickers, width_mm, paper or DEFAULT_PAPER, copies, title)
    return write_atomically(output_path, pdf)


def print_chart(*, out: PathLike, paper: PaperSize = DEFAULT_PAPER) -> Path:
    """Write the colour chart for `calibrate` as a one-page PDF.

    Args:
        out: The PDF file to write.
        paper: "a4" or "letter".

    Example:
        >>> physpatch.print_chart(out="chart.pdf")
    """
    return write_atomically(require_new_file(out, ".pdf"), render_chart_pdf(paper))


@isolate_global_state
def print_marker(
    *,
    out: PathLike,
    size: str | float = DEFAULT_SIZE,
    art: ImageInput | None = None,
    paper: PaperSize = DEFAULT_PAPER,
) -> Path:
    """Write the fiducial marker that indicates the sticker's position in photos, as a PDF.

    Args:
        out: The PDF file to write.
        size: The width of the sticker.
        art: The sticker's artwork. The marker is made small enough for the artwork to occlude it.
        paper: "a4" or "letter".

    Example:
        >>> physpatch.print_marker(size="60mm", art="cat.png", out="marker.pdf")
    """
    output_path = require_new_file(out, ".pdf")
    width_mm = parse_size_mm(size)
    alpha_image = None
    if art is not None:
        alpha_image = read_image(resolve_source(art, "art")).convert("RGBA").getchannel("A")
    marker = Marker.from_sticker(width_mm, alpha_image)
    caption = f"marker for the middle of a sticker {marker.sticker_width_mm} mm wide"
    pdf = render_sticker_pdf([(caption, marker.render_image())], marker.width_mm, paper)
    return write_atomically(output_path, pdf)
