"""The colour chart for printer calibration.

Charts printed by earlier releases must stay readable, so this layout must never change.
"""

import io
from itertools import product

import numpy as np
from numpy.typing import NDArray
from reportlab.lib.units import mm
from reportlab.pdfgen.canvas import Canvas

from physpatch.imaging.fiducials import FIDUCIAL_CELLS, draw_fiducial
from physpatch.printing.layout import get_page_size_mm
from physpatch.printing.sheet import create_canvas, disable_ascii85

# This grid fits both A4 and Letter paper.
COLUMN_COUNT = 21
ROW_COUNT = 27
CELL_MM = 9

FIDUCIAL_MM = 21
FIDUCIAL_BLOCK_RADIUS = 1.5  # Each fiducial is centred in a blank block of 3 x 3 cells.
FIRST_FIDUCIAL_ID = 200
# This maps each ArUco ID to the x and y of its centre, in cells.
FIDUCIAL_CENTERS = dict(
    enumerate(
        product((1.5, COLUMN_COUNT - 1.5), (1.5, ROW_COUNT / 2, ROW_COUNT - 1.5)), FIRST_FIDUCIAL_ID
    )
)

# Grey cells are spread over the page to measure the illumination. The lightest levels may clip.
GRAY_LEVELS = (140, 180, 210, 235, 255)
GRAY_LEVEL_CYCLE = [0, 3, 1, 4, 2, 0, 4]  # These are indices into `GRAY_LEVELS`.
GRAY_CELL_PERIOD = 5
CUBE_LEVEL_COUNT = 7  # The training colours are a regular grid with this many levels per channel.
# The held-out colours are an additive recurrence with these steps. Unlike a random generator's
# output, this low-discrepancy sequence cannot change between library versions.
HELD_OUT_STEPS = (0.8192, 0.6710, 0.5497)
SHUFFLE_STRIDE = 151  # This gives adjacent cells dissimilar colours, so that glare is detectable.


def _list_cell_positions() -> NDArray[np.int64]:
    """Return the `(N, 2)` column and row of each cell outside the fiducials, in row-major order."""
    return np.array(
        [
            (column, row)
            for row, column in product(range(ROW_COUNT), range(COLUMN_COUNT))
            if all(
                max(abs(column + 0.5 - x), abs(row + 0.5 - y)) > FIDUCIAL_BLOCK_RADIUS
                for x, y in FIDUCIAL_CENTERS.values()
            )
        ]
    )


def _assign_cell_colors(is_gray: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the `(N, 3)` 8-bit sRGB colours of the cells, and the mask of the held-out cells."""
    colors = np.zeros((len(is_gray), 3), int)
    colors[is_gray] = np.resize(np.take(GRAY_LEVELS, GRAY_LEVEL_CYCLE), is_gray.sum())[:, None]

    color_count = int((~is_gray).sum())
    cube_colors = np.array(list(product(np.linspace(0, 255, CUBE_LEVEL_COUNT), repeat=3)))
    held_out_count = color_count - len(cube_colors)
    held_out_colors = np.arange(1, held_out_count + 1)[:, None] * HELD_OUT_STEPS % 1 * 255
    permutation = np.arange(color_count) * SHUFFLE_STRIDE % color_count
    colors[~is_gray] = np.concatenate([cube_colors, held_out_colors]).round()[permutation]

    is_held_out = np.zeros_like(is_gray)
    is_held_out[~is_gray] = permutation >= len(cube_colors)
    return colors, is_held_out


CELL_POSITIONS = _list_cell_positions()
IS_GRAY_CELL = (CELL_POSITIONS @ (1, 2)) % GRAY_CELL_PERIOD == 0
CELL_COLORS, IS_HELD_OUT_CELL = _assign_cell_colors(IS_GRAY_CELL)


@disable_ascii85()
def render_chart_pdf(paper: str) -> bytes:
    """Return the chart as a one-page PDF, centred on `paper`."""
    page_width_mm, page_height_mm = get_page_size_mm(paper)
    buffer = io.BytesIO()
    canvas = create_canvas(buffer, (page_width_mm, page_height_mm), "physpatch colour chart")
    # The origin moves to the chart's top left corner.
    canvas.translate(
        (page_width_mm - COLUMN_COUNT * CELL_MM) / 2 * mm,
        (page_height_mm + ROW_COUNT * CELL_MM) / 2 * mm,
    )
    for (left_mm, top_mm), color in zip(CELL_POSITIONS * CELL_MM, CELL_COLORS / 255, strict=True):
        canvas.setFillColorRGB(*color)
        canvas.rect(*_to_pdf_square(left_mm, top_mm, CELL_MM), stroke=0, fill=1)
    canvas.setFillColorRGB(0, 0, 0)
    for fiducial_id, center in FIDUCIAL_CENTERS.items():
        _draw_vector_fiducial(canvas, fiducial_id, center)
    canvas.setFont("Helvetica", 7.5)
    canvas.drawString(
        0,
        -(ROW_COUNT * CELL_MM + 5) * mm,
        "physpatch colour chart. Print it on the paper and with the settings of your stickers. "
        "Lay it flat and take three photos of the whole page, without flash.",
    )
    canvas.save()
    return buffer.getvalue()


def _to_pdf_square(left_mm: float, top_mm: float, side_mm: float) -> tuple[float, ...]:
    """Convert a square with y downwards to a PDF rectangle: x, y, width and height in points."""
    return left_mm * mm, -(top_mm + side_mm) * mm, side_mm * mm, side_mm * mm


def _draw_vector_fiducial(canvas: Canvas, fiducial_id: int, center: tuple[float, float]) -> None:
    left_mm, top_mm = np.multiply(center, CELL_MM) - FIDUCIAL_MM / 2
    bit_mm = FIDUCIAL_MM / FIDUCIAL_CELLS
    # The squares form one path, so that antialiasing leaves no seams between them.
    path = canvas.beginPath()
    for row, column in np.argwhere(np.asarray(draw_fiducial(fiducial_id)) == 0):
        path.rect(*_to_pdf_square(left_mm + column * bit_mm, top_mm + row * bit_mm, bit_mm))
    canvas.drawPath(path, stroke=0, fill=1)
