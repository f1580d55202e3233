"""CSV parsing, and the `labels.csv` file that assigns classes to a flat directory's images."""

import csv
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path, PureWindowsPath

from physpatch.errors import UserError, wrap_errors

LABELS_FILENAME = "labels.csv"
DELIMITERS = ",;\t"
MAX_HEADER_LINE = 6  # Title lines may precede the header, which is searched for up to this line.

# These are in order of priority. Headers are compared without case, spaces or punctuation.
LABEL_HEADERS = "true_label", "true_class", "ground_truth", "label", "class", "class_name"
# These may also mean an attack's target or a superclass, so they must be the only candidate.
AMBIGUOUS_HEADERS = "category", "target"
CANDIDATE_HEADER_PATTERN = re.compile(r"label|class|categor|target|true|truth|^gt|^y$")
FILE_HEADER_PATTERN = re.compile(r"file|image|img|path|photo")

Row = list[str]


def parse_csv_rows(lines: list[str], header_names: Collection[str]) -> list[Row]:
    """Return the stripped cells of each non-empty row, including the header.

    The delimiter is whichever of `DELIMITERS` is most frequent in the first row.

    Args:
        lines: The lines of the file.
        header_names: Lower-case column names. Title lines above a header that has one of these
            are skipped.
    """
    lines = lines[_find_header_index(lines, header_names) :]
    first_line = lines[0] if lines else ""
    delimiter = max(DELIMITERS, key=first_line.count)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]


def _find_header_index(lines: Sequence[str], header_names: Collection[str]) -> int:
    """Return the index of the first line that is a header with one of `header_names`, or 0."""
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        cells = re.split(r'["\s]*[,;\t]["\s]*', line.casefold().strip('" '))
        has_header_name = any(cell in header_names for cell in cells)
        if len(cells) > 1 and has_header_name and not any(map(str.isdecimal, cells)):
            return index
    return 0


class _ImageLookup:
    """Finds the image that a cell refers to, by file name or stem and in any Unicode form."""

    def __init__(self, images: Sequence[Path]) -> None:
        self._images_by_name = {
            unicodedata.normalize("NFC", name): image
            for image in images
            for name in (image.stem, image.name)
        }

    def find_image(self, cell: str) -> Path | None:
        # `PureWindowsPath` removes directories that are separated by either kind of slash.
        return self._images_by_name.get(PureWindowsPath(unicodedata.normalize("NFC", cell)).name)


def read_label_table(file: Path, images: Sequence[Path]) -> dict[Path, str]:
    """Return the label of each of `images`, which must all have exactly one.

    The header is optional, and rows that refer to other images are ignored.
    """
    rows = _read_padded_rows(file)
    header = [_normalize_header(cell) for cell in rows[0]] if rows else []
    label_column = _find_named_label_column(file, header)
    if label_column is not None:
        rows = rows[1:]

    lookup = _ImageLookup(images)
    candidate_columns = [column for column in range(len(header)) if column != label_column]
    file_column = max(
        candidate_columns,
        key=lambda column: _rank_file_column(header[column], [row[column] for row in rows], lookup),
        default=0,
    )
    image_rows = [(image, row) for row in rows if (image := lookup.find_image(row[file_column]))]
    if label_column is None:
        label_column = _infer_label_column(file, [row for _, row in image_rows], file_column)

    labels: dict[Path, str] = {}
    for image, row in image_rows:
        label = row[label_column]
        if labels.setdefault(image, label) != label:
            raise UserError(
                f"{file} assigns two classes to {image.name}: '{labels[image]}' and '{label}'.\n"
                "Keep only one row for that image."
            )
    for image in images:
        if not labels.get(image):
            raise UserError(
                f"{file} has no class for {image.name}.\n"
                "Add a row for that image, or move it out of the directory."
            )
    return labels


def _read_padded_rows(file: Path) -> list[Row]:
    """Return the rows of a label table, padded with empty cells to an equal length."""
    header_names = [
        name.replace("_", separator)
        for name in (*LABEL_HEADERS, *AMBIGUOUS_HEADERS)
        for separator in ("_", " ", "-", "")
    ]
    hint = "Save it as UTF-8, with a file name and its class on each row."
    with wrap_errors(f"Cannot read {file}", hint):
        rows = parse_csv_rows(file.read_text("utf-8-sig").splitlines(), header_names)
    column_count = max(map(len, rows), default=0)
    return [row + [""] * (column_count - len(row)) for row in rows]


def _normalize_header(cell: str) -> str:
    return re.sub(r"[\W_]+", "", cell.casefold())


def _find_named_label_column(file: Path, header: Row) -> int | None:
    """Return the index of the true label's column, or None if `header` does not name one."""
    for name in map(_normalize_header, (*LABEL_HEADERS, *AMBIGUOUS_HEADERS)):
        if name not in header:
            continue
        if name in AMBIGUOUS_HEADERS:
            candidates = list(filter(CANDIDATE_HEADER_PATTERN.search, header))
        else:
            candidates = [cell for cell in header if cell == name]
        if len(candidates) > 1:
            raise UserError(
                f"{file} has an ambiguous header: {' or '.join(map(repr, candidates))} could be "
                "the true class.\nName that column, and no other, 'label'."
            )
        return header.index(name)
    return None


def _infer_label_column(file: Path, rows: Sequence[Row], file_column: int) -> int:
    """Return the only non-empty column apart from `file_column`, or 0 if there are no rows."""
    filled_columns = {
        column for row in rows for column, cell in enumerate(row) if cell and column != file_column
    }
    if rows and len(filled_columns) != 1:
        raise UserError(
            f"{file} does not identify the column that contains the class.\n"
            "Add a header that names that column 'label'."
        )
    return min(filled_columns, default=0)


def _rank_file_column(
    header_cell: str, cells: Sequence[str], lookup: _ImageLookup
) -> tuple[int, bool, bool]:
    """Return a sort key that is highest for the column that contains the file names.

    The number of matched images comes first. A column of row numbers also matches `1.png`, so
    file suffixes and then the header break ties.
    """
    matches = {image: cell for cell in cells if (image := lookup.find_image(cell))}
    has_suffixes = any(cell.endswith(image.suffix) for image, cell in matches.items())
    return len(matches), has_suffixes, bool(FILE_HEADER_PATTERN.search(header_cell))
