"""A PDF of stickers at their true size, with cut lines and a ruler to verify the scale."""

import io
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from reportlab import rl_config
from reportlab.lib.units import mm
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.pdfgen.pathobject import PDFPathObject

from physpatch.imaging.conversion import composite_on_white
from physpatch.printing.layout import MARGIN_MM, SPACING_MM, SizeMm, compute_layout

MIN_PX_PER_MM = 300 / 25.4  # This is 300 dpi.
# An image above the first multiple of that resolution is finer than any printer, and is reduced
# to about the second.
MAX_OVERSAMPLING = 8
REDUCED_OVERSAMPLING = 4

MIN_OPAQUE_ALPHA = 128
CUT_LINE_GAP_MM = 0.4
CUT_LINE_WIDTH_MM = 0.15
CUT_LINE_GRAY = 0.55
CUT_LINE_TOLERANCE_PX = 0.9  # This is the epsilon of the Douglas-Peucker simplification.
# The vertices are relative to the sticker's bottom left corner.
UP_ARROW_VERTICES_MM = ((0, -4.2), (2.4, -4.2), (1.2, -1.8))

FONT_SIZE_PT = 7
RULER_LENGTH_MM = 100
TITLE_LINE_LENGTH = 56  # This many characters fit to the right of the ruler.
MAX_TITLE_LINES = 3


@contextmanager
def disable_ascii85() -> Iterator[None]:
    """Temporarily turn off ReportLab's global ASCII85 encoding, which is slow and adds size."""
    original_value = rl_config.useA85
    rl_config.useA85 = False
    try:
        yield
    finally:
        rl_config.useA85 = original_value


def create_canvas(buffer: io.BytesIO, page_size_mm: SizeMm, title: str) -> Canvas:
    """Return a canvas for a reproducible PDF that asks viewers not to scale it when printing."""
    canvas = Canvas(buffer, [side_mm * mm for side_mm in page_size_mm], invariant=True)
    canvas.setTitle(title)
    canvas.setViewerPreference("PrintScaling", "None")
    return canvas


@disable_ascii85()
def render_sticker_pdf(
    stickers: Sequence[tuple[str, Image.Image]],
    width_mm: float,
    paper: str,
    copies: int = 1,
    title: str = "",
) -> bytes:
    """Return a PDF with `copies` of each sticker, on as many pages as they need.

    Args:
        stickers: The caption and image of each sticker. All take the first one's aspect ratio.
        title: The text in the footer of each page, which identifies the run.
    """
    _, first_image = stickers[0]
    layout = compute_layout(width_mm, first_image.height / first_image.width, paper)
    buffer = io.BytesIO()
    canvas = create_canvas(buffer, layout.page_size_mm, f"Sticker, {width_mm:g} mm wide")
    # Each sticker is stored once as a form XObject, which its copies refer to.
    form_names = []
    for index, (caption, image) in enumerate(stickers):
        form_name = f"sticker{index}"
        canvas.beginForm(form_name, -SPACING_MM * mm, -SPACING_MM * mm)
        _draw_sticker(canvas, _resize_for_print(image, width_mm), caption, layout.sticker_size_mm)
        canvas.endForm()
        form_names.extend([form_name] * copies)
    for start in range(0, len(form_names), len(layout.positions_mm)):
        for form_name, (x_mm, y_mm) in zip(form_names[start:], layout.positions_mm, strict=False):
            canvas.saveState()
            canvas.translate(x_mm * mm, y_mm * mm)
            canvas.doForm(form_name)
            canvas.restoreState()
        _draw_ruler(canvas, width_mm)
        if title:
            _draw_title(canvas, title)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def _resize_for_print(image: Image.Image, width_mm: float) -> Image.Image:
    """Return `image` as RGBA with at least `MIN_PX_PER_MM`.

    A small image is upscaled here because PDF viewers differ in how they interpolate.
    """
    min_width_px = width_mm * MIN_PX_PER_MM
    if image.width > MAX_OVERSAMPLING * min_width_px:
        image = image.reduce(int(image.width / (REDUCED_OVERSAMPLING * min_width_px)))
    upscale_factor = math.ceil(min_width_px / image.width)
    size = (image.width * upscale_factor, image.height * upscale_factor)
    return image.convert("RGBA").resize(size, Image.Resampling.BICUBIC)


def _trace_cut_lines(alpha: Image.Image, px_per_mm: float) -> list[NDArray[np.float64]]:
    """Return the contours of the opaque region, holes included, dilated by `CUT_LINE_GAP_MM`.

    Each contour is a closed `(N, 2)` polygon, in millimetres from the image's top left.
    """
    gap_px = CUT_LINE_GAP_MM * px_per_mm
    padding_px = math.ceil(gap_px) + 2
    is_outside = np.pad(np.asarray(alpha) < MIN_OPAQUE_ALPHA, padding_px, constant_values=True)
    distances = cv2.distanceTransform(
        is_outside.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE
    )
    dilated_mask = (distances <= gap_px + 0.5).astype(np.uint8)
    contours, _ = cv2.findContours(dilated_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    polygons = [
        cv2.approxPolyDP(contour, CUT_LINE_TOLERANCE_PX, closed=True)[:, 0] for contour in contours
    ]
    return [(polygon.astype(np.float64) + 0.5 - padding_px) / px_per_mm for polygon in polygons]


def _add_polyline(path: PDFPathObject, vertices_mm: Iterable[tuple[float, float]]) -> None:
    (start_x_mm, start_y_mm), *remaining_vertices_mm = vertices_mm
    path.moveTo(start_x_mm * mm, start_y_mm * mm)
    for x_mm, y_mm in remaining_vertices_mm:
        path.lineTo(x_mm * mm, y_mm * mm)


def _draw_sticker(canvas: Canvas, image: Image.Image, caption: str, size_mm: SizeMm) -> None:
    """Draw an RGBA `image` from the origin, with its cut line, an up arrow and `caption`."""
    width_mm, height_mm = size_mm
    canvas.drawImage(ImageReader(composite_on_white(image)), 0, 0, width_mm * mm, height_mm * mm)

    canvas.setStrokeGray(CUT_LINE_GRAY)
    canvas.setLineWidth(CUT_LINE_WIDTH_MM * mm)
    cut_path = canvas.beginPath()
    for polygon in _trace_cut_lines(image.getchannel("A"), image.width / width_mm):
        _add_polyline(cut_path, [(x_mm, height_mm - y_mm) for x_mm, y_mm in polygon])
        cut_path.close()
    canvas.drawPath(cut_path)

    arrow_path = canvas.beginPath()
    _add_polyline(arrow_path, UP_ARROW_VERTICES_MM)
    canvas.drawPath(arrow_path, stroke=0, fill=1)
    canvas.setFont("Helvetica", FONT_SIZE_PT)
    canvas.drawString(3.2 * mm, -4 * mm, f"up   {caption}")


def _get_tick_length_mm(position_mm: int) -> float:
    if position_mm % 10 == 0:
        return 3
    return 2 if position_mm % 5 == 0 else 1.2


def _draw_ruler(canvas: Canvas, sticker_width_mm: float) -> None:
    left = MARGIN_MM * mm
    baseline = (MARGIN_MM + 4) * mm
    canvas.setLineWidth(0.1 * mm)
    canvas.setFont("Helvetica", FONT_SIZE_PT)
    canvas.line(left, baseline, left + RULER_LENGTH_MM * mm, baseline)
    for position_mm in range(RULER_LENGTH_MM + 1):
        x = left + position_mm * mm
        canvas.line(x, baseline, x, baseline + _get_tick_length_mm(position_mm) * mm)
        if position_mm % 10 == 0:
            canvas.drawCentredString(x, baseline + 3.8 * mm, str(position_mm))
    canvas.drawString(
        left,
        MARGIN_MM * mm,
        f"Print at 100%, not 'fit to page': this ruler must measure {RULER_LENGTH_MM} mm. "
        f"The image is then {sticker_width_mm:g} mm wide. Cut just inside the grey line.",
    )


def _draw_title(canvas: Canvas, title: str) -> None:
    # The standard PDF fonts cover little beyond Latin script, so matplotlib's DejaVu is embedded.
    # `find_spec` locates it without the cost of importing matplotlib.
    matplotlib_spec = find_spec("matplotlib")
    assert matplotlib_spec
    font_directory = Path(str(matplotlib_spec.origin)).parent / "mpl-data/fonts/ttf"
    registerFont(TTFont("DejaVu", font_directory / "DejaVuSans.ttf"))
    canvas.setFont("DejaVu", FONT_SIZE_PT)
    left = (MARGIN_MM + RULER_LENGTH_MM + 8) * mm
    for line_index, line in enumerate(textwrap.wrap(title, TITLE_LINE_LENGTH)[:MAX_TITLE_LINES]):
        canvas.drawString(left, (MARGIN_MM + 10 - 3 * line_index) * mm, line)
