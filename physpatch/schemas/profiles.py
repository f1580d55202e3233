"""A printer profile: a 3D lookup table (LUT) from input colours to printed colours."""

from itertools import product
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from physpatch.schemas.migrations import PROFILE_FORMAT_VERSION
from physpatch.schemas.records import Record

LUT_SIZE = 16  # Since 255 is 15 x 17, each of these levels is an exact 8-bit value.
# These are the `(LUT_SIZE**3, 3)` input colours in table order, with blue changing fastest.
LUT_INPUT_COLORS = np.array(list(product(np.linspace(0, 1, LUT_SIZE), repeat=3)))
LUT_ENTRY_COUNT = len(LUT_INPUT_COLORS)
DEFAULT_PAPER_WHITE = (0.95, 0.95, 0.95)  # This is typical of office paper.

UnitFloat = Annotated[float, Field(ge=0, le=1)]
Color = tuple[UnitFloat, UnitFloat, UnitFloat]


class ChartPhoto(Record):
    """A photo of the colour chart, with the `problem` that excluded it from the fit, if any."""

    file: str
    problem: str | None


class ProfileFit(Record):
    """The validation of a profile. Errors are CIEDE2000 differences on the held-out cells.

    Attributes:
        withheld_cells: The number of held-out cells.
        worst_error: The maximum error.
        mean_error_unprofiled: The mean error of the identity mapping.
    """

    photos: list[ChartPhoto]
    withheld_cells: int
    mean_error: float
    worst_error: float
    mean_error_unprofiled: float


class PrinterProfile(Record):
    """The measured response of a printer and camera.

    Attributes:
        source: What the profile was fitted to, or converted from.
        paper: The sRGB colour of the paper, as photographed.
        spread: The standard deviation of one cell's colour between photos.
        blur: A Gaussian sigma, as a fraction of the photo's short side.
        blur_mm: That sigma, in millimetres on the page.
        table: The sRGB colour for each of `LUT_INPUT_COLORS`, relative to paper white.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    format_version: int = PROFILE_FORMAT_VERSION
    source: Literal["chart", "icc", "sticker"]
    fit: ProfileFit | None = None
    paper: Color = DEFAULT_PAPER_WHITE
    spread: UnitFloat = 0
    blur: UnitFloat = 0
    blur_mm: float = Field(default=0, ge=0, le=100)
    table: list[Color] = Field(min_length=LUT_ENTRY_COUNT, max_length=LUT_ENTRY_COUNT, repr=False)

    @classmethod
    def from_table(cls, table_rgb: NDArray[Any], **fields: Any) -> "PrinterProfile":
        """Return a profile with `table_rgb`, `(LUT_ENTRY_COUNT, 3)`, clipped and rounded."""
        return cls(table=table_rgb.astype(float).clip(0, 1).round(4).tolist(), **fields)

    def to_json(self) -> str:
        # Indentation would spread `table` over 20,000 lines.
        return self.model_dump_json() + "\n"
