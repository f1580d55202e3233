"""The benchmark suite writes its tables into the manual."""

import re

import pytest

from benchmarks.runner import PART_NAMES
from benchmarks.tables import Table, replace_table
from tests.support.paths import REPOSITORY_ROOT

PAGE = """Before.
<!-- table: first -->
| old |
<!-- end of table -->
<!-- table: second -->
| other |
<!-- end of table -->
"""


def test_replace_table_changes_only_the_named_block():
    table = Table("first", ["Case", "Rate"], summary="One case.")
    table.add_row("A", "99%")
    expected_block = "| Case | Rate |\n|---|---|\n| A | 99% |\n\nOne case.\n"
    updated_page = replace_table(PAGE, table.name, table.to_markdown())
    assert updated_page == PAGE.replace("| old |\n", expected_block)


def test_add_row_rejects_wrong_cell_count():
    with pytest.raises(ValueError, match="shorter"):
        Table("first", ["Case", "Rate"]).add_row("A")


def test_manual_has_a_filled_block_for_every_benchmark_table():
    sources = [
        (REPOSITORY_ROOT / "benchmarks" / "parts" / f"{name}.py").read_text("utf-8")
        for name in PART_NAMES
    ]
    table_names = re.findall(r'Table\(\s*"(\w+)"', "".join(sources))
    page = (REPOSITORY_ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    assert sorted(re.findall(r"<!-- table: (\w+) -->\n\|", page)) == sorted(table_names)
