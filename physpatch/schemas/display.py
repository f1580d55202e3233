"""How a result appears in a Python session and in a notebook."""

from abc import abstractmethod
from html import escape

from physpatch.schemas.records import Record

MAX_REPR_ROWS = 3


class Result(Record):
    """Base class of the records that the public functions return."""

    def describe_result(self) -> str:
        """Return the main figures as one line."""
        rows = self.list_display_rows()[:MAX_REPR_ROWS]
        return "; ".join(f"{heading}: {value}" for heading, value in rows)

    @abstractmethod
    def list_display_rows(self) -> list[tuple[str, str]]:
        """Return a heading and a value for each main figure, the most important first."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({' '.join(self.describe_result().split())})"

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{escape(heading)}</th><td>{escape(value)}</td></tr>"
            for heading, value in self.list_display_rows()
        )
        notes = "".join(f"<li>{escape(note)}</li>" for note in getattr(self, "notes", ()))
        return f"<table><caption>{escape(repr(self))}</caption>{rows}</table><ul>{notes}</ul>"
