"""The manual's figures."""

from collections.abc import Mapping
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from benchmarks.tables import DOCS_DIRECTORY

TILE_PX = 220
CAPTION_PX = 20


def write_figure(file_name: str, *rows: Mapping[str, Path]) -> None:
    """Write rows of images, each a mapping from captions to paths, as `docs/images/file_name`."""
    row_height = TILE_PX + CAPTION_PX
    figure = Image.new("RGB", (len(rows[0]) * TILE_PX, len(rows) * row_height), "white")
    for row_index, row in enumerate(rows):
        for column_index, (caption, path) in enumerate(row.items()):
            left, top = column_index * TILE_PX, row_index * row_height
            tile = ImageOps.contain(Image.open(path).convert("RGB"), (TILE_PX - 4, TILE_PX - 4))
            figure.paste(tile, (left + 2, top))
            ImageDraw.Draw(figure).text(
                (left + 3, top + TILE_PX - 1), caption, "black", font_size=14
            )
    figure.save(DOCS_DIRECTORY / "images" / file_name, quality=88)
