"""Terminal output, and calls to the library that reserve stdout for the command's result."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from physpatch.config import MAX_SHOWN_NOTES

from .options import omit_unset_options

if TYPE_CHECKING:
    from physpatch.schemas.records import Rate, Record
    from physpatch.schemas.runs import ClassRate, SimulatedScore

ResultT = TypeVar("ResultT")

EXTREME_CLASS_COUNT = 5
STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2


def call_api(function: Callable[..., ResultT], /, **options: Any) -> ResultT:
    """Call `function` with the options that are set, and with stdout redirected to stderr.

    Models, downloads and native libraries may print, which would corrupt the `--json` output.
    """
    with _redirect_native_stdout(), redirect_stdout(sys.stderr):
        return function(**omit_unset_options(options))


@contextmanager
def _redirect_native_stdout() -> Iterator[None]:
    """Redirect the stdout file descriptor, to which torch's Gloo backend writes a banner."""
    sys.stdout.flush()
    original_descriptor = os.dup(STDOUT_DESCRIPTOR)
    try:
        os.dup2(STDERR_DESCRIPTOR, STDOUT_DESCRIPTOR)
        yield
    finally:
        os.dup2(original_descriptor, STDOUT_DESCRIPTOR)
        os.close(original_descriptor)


def is_main_process() -> bool:
    """Return whether this is rank 0, the only process under `accelerate launch` that prints."""
    return os.environ.get("RANK", "0") == "0"


def print_lines(*lines: str, use_stderr: bool = False) -> None:
    """Print `lines`, with spaces in place of control characters that file names may contain."""
    encoding = (sys.stderr if use_stderr else sys.stdout).encoding or "utf-8"
    for line in lines:
        text = "".join(character if character.isprintable() else " " for character in line)
        typer.echo(text.encode(encoding, "backslashreplace").decode(encoding), err=use_stderr)


def print_error(message: str) -> None:
    print_lines(*message.splitlines(), use_stderr=True)


def print_json(result: "Record") -> None:
    """Print `result` as ASCII JSON, which is valid in any terminal encoding."""
    typer.echo(json.dumps(json.loads(result.to_json()), indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` in left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_lines("  ".join(map(str.ljust, row, widths)).rstrip())


def print_rates(rates: Iterable[tuple[str, "Rate"]], unit: str) -> None:
    """Print each heading with its rate and its sample size, which is counted in `unit`."""
    print_table([(f"  {heading}", rate.summary, f"{unit}: {rate.n}") for heading, rate in rates])


def print_notes(notes: Sequence[str], max_count: int = MAX_SHOWN_NOTES) -> None:
    """Print the first `max_count` notes, and the number of the remaining ones."""
    print_lines(*(f"Note: {note}" for note in notes[:max_count]))
    if hidden_count := len(notes[max_count:]):
        print_lines(f"({hidden_count} more in the report and the JSON.)")


def print_simulated_score(score: "SimulatedScore") -> None:
    """Print the simulated success rates, overall and for each photo or class."""
    from physpatch.reporting.headlines import describe_interval

    print_rates(score.scores, score.trial_unit)
    if score.per_class:
        _print_class_rates(score.per_class)
    else:
        rows = [
            (f"  {photo.file}", f"{photo.success_rate:4.0%}", f"views: {photo.n}", photo.remark)
            for photo in score.per_photo or []
        ]
        print_lines("Each photo:")
        print_table(rows)
    print_lines(describe_interval(score))
    if score.occluded_fraction is not None:
        print_lines(f"The patch occludes {score.occluded_fraction:.0%} of the object's box.")


def _print_class_rates(rates: Sequence["ClassRate"]) -> None:
    """Print the scored classes. Of a long list, only the highest and the lowest rates are shown."""
    rows = [(f"  {rate.label.name}", rate.brief, f"images: {rate.n}") for rate in rates if rate.n]
    if (hidden_count := len(rows) - 2 * EXTREME_CLASS_COUNT) > 1:
        rows[EXTREME_CLASS_COUNT:-EXTREME_CLASS_COUNT] = [(f"  ({hidden_count} more)", "", "")]
    print_lines("Each class:")
    print_table(rows)


def print_written_file(file: Path, hint: str, as_json: bool) -> None:
    """Print the path of `file` with `hint`, or as JSON with the file's extension as the key."""
    if as_json:
        extension = file.suffix.removeprefix(".").lower()
        print_lines(json.dumps({extension: str(file)}))
    else:
        print_lines(f"Wrote {file}. {hint}")


def format_command(*arguments: object) -> str:
    """Return an indented `physpatch` command line that is quoted for the platform's shell."""
    return "  " + " ".join(_quote_argument(str(argument)) for argument in ("physpatch", *arguments))


def _quote_argument(argument: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(argument)
    if re.fullmatch(r"[\w.:\\/-]+", argument):
        return argument
    # Only double quotes work in both cmd and PowerShell.
    return '"' + argument.replace('"', '""') + '"'
