"""Markdown tables, and their marked blocks in docs/benchmarks.md."""

import platform
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

import physpatch

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
END_MARKER = "<!-- end of table -->"


@dataclass
class Table:
    """A table that replaces the block after `<!-- table: NAME -->`.

    Attributes:
        summary: A paragraph of aggregate figures, shown below the rows.
    """

    name: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    summary: str = ""

    def add_row(self, *cells: object) -> None:
        """Append a row, and print it as a progress message."""
        row = [str(cell) for _, cell in zip(self.header, cells, strict=True)]
        self.rows.append(row)
        print(f"{self.name}: {' | '.join(row)}", flush=True)

    def to_markdown(self) -> str:
        lines = [f"| {' | '.join(row)} |" for row in (self.header, *self.rows)]
        lines.insert(1, "|" + "---|" * len(self.header))
        if self.summary:
            lines += ["", self.summary]
        return "\n".join(lines) + "\n"


def replace_table(page: str, name: str, markdown: str) -> str:
    """Return `page` with `markdown` between the markers of the table `name`."""
    start_marker = f"<!-- table: {name} -->"
    start = page.index(start_marker) + len(start_marker)
    end = page.index(END_MARKER, start)
    return f"{page[:start]}\n{markdown}{page[end:]}"


def describe_environment() -> str:
    """Return the version, the date and the instruction set, as a table's caption."""
    import torch

    processor = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return f"physpatch {physpatch.__version__}, {date.today()}, one core ({processor})."
