"""Class names are read in output order from text, CSV and JSON files."""

import pytest

from physpatch import UserError
from physpatch.models.classes import ClassNames


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "0 cat\n2 big dog\n1 owl\n"),
        ("txt", "1: cat\n2: owl\n3: big dog\n"),
        ("csv", "id,name\n0,cat\n1,owl\n2,big dog\n"),
        ("csv", '\ufeffName;ID\r\n"big dog";2\r\ncat;0\r\nowl;1\r\n;\r\n'),
        ("csv", "0,cat\n1,owl\n2,big dog"),
        ("json", '["cat", "owl", "big dog"]'),
        ("json", '{"2": "big dog", "0": "cat", "1": "owl"}'),
        ("json", '{"owl": 1, "cat": 0, "big dog": 2}'),
        ("json", '{"id2label": {"0": "cat", "1": "owl", "2": "big dog"}}'),
    ],
)
def test_class_file_is_parsed_in_index_order(tmp_path, suffix, text):
    file = tmp_path / f"classes.{suffix}"
    file.write_bytes(text.encode())
    assert ClassNames.from_option(file).descriptions == ("cat", "owl", "big dog")


def test_numeric_prefix_of_a_name_is_not_parsed_as_an_index(tmp_path):
    file = tmp_path / "classes.txt"
    file.write_text("1 euro\n2 euro\n")
    assert ClassNames.from_option(file).descriptions == ("1 euro", "2 euro")


def test_gap_in_class_indices_is_rejected(tmp_path):
    file = tmp_path / "classes.txt"
    file.write_text("0 cat\n2 dog\n")
    with pytest.raises(UserError, match="id 2, but 1 was expected"):
        ClassNames.from_option(file)
