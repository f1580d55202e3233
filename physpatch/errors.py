"""The exception for invalid user input, and helpers that format its messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

MAX_CAUSE_LENGTH = 200  # Characters of a library's message that `wrap_errors` quotes.

_UNSET: Final = object()
# This is a global rather than a context variable, because worker threads must see it too.
_command_line_names_enabled = False


class UserError(ValueError):
    """Invalid input. The message states the cause and then how to fix it."""


@contextmanager
def use_command_line_names() -> Iterator[None]:
    """Make `format_option` return command-line options instead of Python keywords."""
    global _command_line_names_enabled
    was_enabled = _command_line_names_enabled
    _command_line_names_enabled = True
    try:
        yield
    finally:
        _command_line_names_enabled = was_enabled


def format_option(keyword: str, value: object = _UNSET, *, flag: str | None = None) -> str:
    """Return a parameter, and optionally its value, in the syntax of the active interface.

    The result is `max_size='80mm'` in Python, and `--max-size 80mm` inside
    `use_command_line_names`. Call this when the message is built, not at import time.

    Args:
        keyword: The Python keyword.
        value: The value to show. If omitted, only the name is returned.
        flag: The command-line option, if it is not `keyword` with hyphens.
    """
    if not _command_line_names_enabled:
        return keyword if value is _UNSET else f"{keyword}={_format_python_value(value)}"
    flag = flag or "--" + keyword.replace("_", "-")
    if value is _UNSET or value is True:
        return flag
    if value is False:
        return "--no-" + flag.removeprefix("--")
    return f"{flag} {_format_command_line_value(value)}"


def _format_python_value(value: object) -> str:
    if hasattr(value, "__fspath__"):
        return repr(str(value))
    return repr(value) if isinstance(value, str) else str(value)


def _format_command_line_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_format_command_line_value, value))
    text = str(value)
    if isinstance(value, float):
        return text.removesuffix(".0")
    needs_quotes = not text or any(character.isspace() for character in text)
    return f'"{text}"' if needs_quotes else text


@contextmanager
def wrap_errors(
    message: str, hint: str, exception_type: type[Exception] = Exception
) -> Iterator[None]:
    """Convert a library's exception to a `UserError`. A `UserError` propagates unchanged.

    Args:
        message: What failed, without a full stop. The first line of the cause is appended.
        hint: How to fix the problem. It becomes the second line.
        exception_type: The exceptions to convert.
    """
    try:
        yield
    except UserError:
        raise
    except exception_type as error:
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        cause = reason.splitlines()[0][:MAX_CAUSE_LENGTH].rstrip(". ")
        raise UserError(f"{message}: {cause}.\n{hint}") from error
