"""Parsing of class names from the file formats that training tools write."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from physpatch.errors import wrap_errors
from physpatch.io.files import PathLike
from physpatch.io.tables import parse_csv_rows

NAME_COLUMNS = "name", "display_name", "class_name", "label", "class"
NAME_KEYS = "id2label", "label_names", "names"
# These match the start of a list or a map. A class name such as '[other]' matches neither.
JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*(["{\[\]]|\d+\s*,))')
PYTHON_LITERAL_START = re.compile(r"\s*(\{\s*\d+\s*:|[\[{]\s*')")
NUMBERED_LINE = re.compile(r"(\d+)[\s:,;]+(.+)")


def read_class_names(path: PathLike) -> tuple[str, ...]:
    """Return the names in a text, CSV, JSON or YAML file, in the order of the model's outputs."""
    hint = "Use UTF-8 text with one name per line, a CSV of id and name, or a JSON or YAML list."
    with wrap_errors(f"Cannot read the classes in {path}", hint):
        file = Path(path)
        names = _parse_text(file.read_text(encoding="utf-8-sig"), file.suffix.lower())
        if not (names and all(map(str.strip, names))):
            raise ValueError("a name is missing")
    return tuple(" ".join(name.split()) for name in names)


def _parse_text(text: str, suffix: str) -> list[str]:
    if suffix in (".yaml", ".yml"):
        # BaseLoader builds only strings, lists and maps, so 'no' and '010' remain names.
        return _parse_document(yaml.load(text, yaml.BaseLoader))
    if PYTHON_LITERAL_START.match(text):
        return _parse_document(ast.literal_eval(text.strip()))
    if suffix == ".json" or JSON_START.match(text):
        return _parse_document(json.loads(text))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    rows = parse_csv_rows(lines, NAME_COLUMNS)
    return _parse_table(rows, is_csv=suffix in (".csv", ".tsv")) or _parse_lines(lines)


def _parse_document(document: Any) -> list[str]:
    """Return the names in parsed JSON or YAML: a list, a map, or either under `NAME_KEYS`."""
    if isinstance(document, list):
        if document and all(isinstance(entry, dict) for entry in document):
            return _sort_by_index((entry["id"], entry["name"]) for entry in document)
        return list(map(_require_scalar, document))
    if not (document and isinstance(document, dict)):
        raise ValueError("it contains no list or map of names")
    for key in NAME_KEYS:
        if document.get(key) and isinstance(document[key], list | dict):
            names = _parse_document(document[key])
            if str(document.get("nc", len(names))) != str(len(names)):
                raise ValueError(f"nc is {document['nc']}, but there are {len(names)} names")
            return names
    has_index_keys = all(str(key).isdecimal() for key in document)
    if has_index_keys and not all(isinstance(value, int) for value in document.values()):
        return _sort_by_index(
            (index, _require_scalar(entry[-1] if isinstance(entry, list) else entry))
            for index, entry in document.items()
        )
    # torchvision's `class_to_idx` maps each name to its index.
    if all(str(value).isdecimal() for value in document.values()):
        return _sort_by_index((index, name) for name, index in document.items())
    raise ValueError("it has no list or map under 'names', and is not a map of index and name")


def _require_scalar(name: object) -> str:
    if name is None or isinstance(name, list | dict):
        raise ValueError(f"{name} is not a class name")
    return str(name)


def _parse_table(rows: list[list[str]], *, is_csv: bool) -> list[str] | None:
    """Return the names in a table, or None if `rows` is not a table.

    A table has a header with one of `NAME_COLUMNS`, or is a CSV file with index and name columns.
    """
    header = [cell.casefold().replace(" ", "_") for cell in rows[0]] if rows else []
    has_header = bool(set(header) & set(NAME_COLUMNS)) and (is_csv or len(header) > 1)
    columns = list(zip(*(rows[1:] if has_header else rows), strict=False))
    id_column = next((column for column in columns if all(map(str.isdecimal, column))), None)
    if not (has_header or (is_csv and id_column and len(columns) > 1)):
        return None
    name_columns = [
        columns[header.index(name)] for name in NAME_COLUMNS if has_header and name in header
    ]
    names = next(
        column
        for column in (*name_columns, *columns)
        if column is not id_column or len(columns) == 1
    )
    if id_column and id_column is not names:
        return _sort_by_index(zip(id_column, names, strict=True))
    return list(names)


def _parse_lines(lines: list[str]) -> list[str]:
    """Return one name per line, without any index prefix.

    '0 cat' and '1: dog' have index prefixes, whereas '1 euro' and '2 euro' are complete names.
    """
    entries = [match.groups() for line in lines if (match := NUMBERED_LINE.fullmatch(line))]
    indices = {int(index) for index, _ in entries}
    unique_names = {name for _, name in entries}
    is_numbered = len(entries) == len(lines) and len(unique_names) > len(lines) / 2
    if is_numbered and (0 in indices or max(indices) == len(lines)):
        return _sort_by_index(entries)
    return lines


def _sort_by_index(entries: Iterable[Sequence[Any]]) -> list[str]:
    """Return the names of `(index, name)` pairs, whose indices must be consecutive from 0 or 1."""
    sorted_entries = sorted((int(index), str(name)) for index, name in entries)
    first_index = min(sorted_entries[0][0], 1)
    for expected_index, (index, name) in enumerate(sorted_entries, first_index):
        if index != expected_index:
            raise ValueError(f"'{name}' has the id {index}, but {expected_index} was expected")
    return [name for _, name in sorted_entries]
