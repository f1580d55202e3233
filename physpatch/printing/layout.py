"""Page sizes, and the arrangement of stickers on a page. Lengths are in millimetres."""

import math
from dataclasses import dataclass

from reportlab.lib.pagesizes import A4, LETTER
from reportlab.lib.units import mm

from physpatch.errors import UserError, format_option

SizeMm = tuple[float, float]  # The order is width, height.

PAGE_SIZES_MM = {"a4": (A4[0] / mm, A4[1] / mm), "letter": (LETTER[0] / mm, LETTER[1] / mm)}
MARGIN_MM = 10  # Office printers cannot print up to the edge of the paper.
FOOTER_MM = 16
SPACING_MM = 8  # The gap between stickers also holds a caption.
FIT_TOLERANCE_MM = 1e-3


@dataclass(frozen=True)
class PageLayout:
    """A grid of equal stickers on one page.

    Attributes:
        positions_mm: The bottom left corner of each sticker, with y upwards as in PDF.
    """

    page_size_mm: SizeMm
    sticker_size_mm: SizeMm
    positions_mm: list[tuple[float, float]]


def get_page_size_mm(paper: str) -> SizeMm:
    """Return the portrait size of `paper`, which is a key of `PAGE_SIZES_MM`."""
    if paper not in PAGE_SIZES_MM:
        raise UserError(f"{format_option('paper', paper)} is not supported.\nUse a4 or letter.")
    return PAGE_SIZES_MM[paper]


def compute_max_width_mm(aspect: float, paper: str) -> float:
    """Return the maximum width of a sticker with height/width `aspect`, in either orientation."""
    return max(_compute_width_limit_mm(aspect, size) for size in _list_orientations(paper))


def compute_layout(width_mm: float, aspect: float, paper: str) -> PageLayout:
    """Arrange stickers with height/width `aspect`, in landscape only if portrait is too narrow.

    Raises:
        UserError: If a sticker fits in neither orientation.
    """
    height_mm = width_mm * aspect
    for page_size_mm in _list_orientations(paper):
        if width_mm <= _compute_width_limit_mm(aspect, page_size_mm) + FIT_TOLERANCE_MM:
            return _arrange_grid(page_size_mm, (width_mm, height_mm))
    max_width_mm = math.floor(compute_max_width_mm(aspect, paper) + FIT_TOLERANCE_MM)
    raise UserError(
        f"A sticker of {width_mm:.0f} x {height_mm:.0f} mm does not fit on {paper.title()} paper.\n"
        f"Use a {format_option('size')} of at most {max_width_mm}mm."
    )


def _list_orientations(paper: str) -> list[SizeMm]:
    """Return the portrait size, then the landscape size."""
    width_mm, height_mm = get_page_size_mm(paper)
    return [(width_mm, height_mm), (height_mm, width_mm)]


def _compute_printable_size_mm(page_size_mm: SizeMm) -> SizeMm:
    width_mm, height_mm = page_size_mm
    return width_mm - 2 * MARGIN_MM, height_mm - 2 * MARGIN_MM - FOOTER_MM


def _compute_width_limit_mm(aspect: float, page_size_mm: SizeMm) -> float:
    printable_width_mm, printable_height_mm = _compute_printable_size_mm(page_size_mm)
    return min(printable_width_mm, printable_height_mm / aspect)


def _arrange_grid(page_size_mm: SizeMm, sticker_size_mm: SizeMm) -> PageLayout:
    width_mm, height_mm = sticker_size_mm
    printable_width_mm, printable_height_mm = _compute_printable_size_mm(page_size_mm)
    column_pitch_mm = width_mm + SPACING_MM
    row_pitch_mm = height_mm + SPACING_MM
    column_count = max(int((printable_width_mm + SPACING_MM) // column_pitch_mm), 1)
    row_count = max(int((printable_height_mm + SPACING_MM) // row_pitch_mm), 1)
    first_row_y_mm = page_size_mm[1] - MARGIN_MM - height_mm
    positions_mm = [
        (MARGIN_MM + column * column_pitch_mm, first_row_y_mm - row * row_pitch_mm)
        for row in range(row_count)
        for column in range(column_count)
    ]
    return PageLayout(page_size_mm, sticker_size_mm, positions_mm)
