"""Class files in the formats that training tools write."""

import pytest

from physpatch import UserError
from physpatch.models.classes import ClassNames


def parse_class_file(directory, file_name, text):
    """Write `text` to a file, and return the class names that are read from it."""
    (directory / file_name).write_bytes(text.encode())
    return ClassNames.from_option(directory / file_name).descriptions


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("data.yaml", "train: images/train\nnames:\n  2: big dog\n  0: cat  # pet\n  1: owl\n"),
        ("data.yaml", "\ufeffnc: 3\r\nnames: ['cat', 'owl', 'big dog']\r\n"),
        ("DATA.YML", "names:\n- cat\n- owl\n- big dog\ndownload: |\n  import os\n"),
        ("classes.yaml", "- cat\n- owl\n- big dog\n"),
        ("classes.yaml", "owl: 1\ncat: 0\nbig dog: 2\n"),
        ("labels.txt", '{\n"0": "cat",\n"1": "owl",\n"2": "big dog"\n}'),
        ("labels.txt", '\n[\n\t"cat",\n\t"owl",\n\t"big dog"\n]\n'),
        ("labels.txt", '{"0": ["n01", "cat"], "1": ["n02", "owl"], "2": ["n03", "big dog"]}'),
        ("labels.txt", "{0: 'cat',\n 1: \"owl\",\n 2: 'big dog'}\n"),
        ("labels.txt", "['cat', 'owl', 'big dog']"),
        ("metadata.json", '{"names": {"0": "cat", "1": "owl", "2": "big dog"}, "stride": 32}'),
    ],
)
def test_structured_class_files_return_names_in_index_order(tmp_path, file_name, text):
    assert parse_class_file(tmp_path, file_name, text) == ("cat", "owl", "big dog")


def test_yaml_names_are_not_converted_to_booleans_or_numbers(tmp_path):
    names = parse_class_file(tmp_path, "data.yaml", "names: [no, on, null, 010, 1.10]")
    assert names == ("no", "on", "null", "010", "1.10")


def test_bracketed_names_are_not_parsed_as_json(tmp_path):
    assert parse_class_file(tmp_path, "a.txt", "[none]\ncat\n[other]") == (
        "[none]",
        "cat",
        "[other]",
    )


@pytest.mark.parametrize(
    ("file_name", "text"),
    [("a.txt", "person\n"), ("a.txt", "0 person"), ("a.yaml", "names:\n  0: person\n")],
)
def test_single_class_name_is_accepted(tmp_path, file_name, text):
    assert parse_class_file(tmp_path, file_name, text) == ("person",)


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("data.yaml", "train: images\nval: images\n", "no list or map under 'names'"),
        ("data.yaml", "nc: 80\nnames: coco.names\n", "no list or map under 'names'"),
        ("data.yaml", "nc: 3\nnames: [cat, owl]\n", "nc is 3, but there are 2 names"),
        ("data.yaml", "names:\n  0: cat\n  2: owl\n", "but 1 was expected"),
        ("data.yaml", "names: [cat, owl", "Cannot read"),
        ("data.yaml", "", "no list or map"),
        ("labels.txt", '{\n"0": "cat",\n"1": "owl"', "Cannot read"),
        ("labels.txt", '["cat", null]', "None is not a class name"),
        ("labels.txt", "[]", "name is missing"),
    ],
)
def test_invalid_class_file_is_rejected(tmp_path, file_name, text, message):
    with pytest.raises(UserError, match=message):
        parse_class_file(tmp_path, file_name, text)


def test_text_file_may_have_bom_and_crlf(tmp_path):
    text = "\ufeffrot \r\ngrün\r\nblau\r\n\r\n"
    assert parse_class_file(tmp_path, "names.txt", text) == ("rot", "grün", "blau")


@pytest.mark.parametrize("preamble", ["sep=;", "Our parts;\n;", "# Exported today"])
def test_lines_before_csv_header_are_skipped(tmp_path, preamble):
    text = f"{preamble}\nid;name\n1;faulty\n0;good\n"
    assert parse_class_file(tmp_path, "classes.csv", text) == ("good", "faulty")
