"""Path validation, and atomic writes that never replace a user's file."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from uuid import uuid4

from physpatch.errors import UserError, format_option, wrap_errors

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"),
}
VIDEO_SUFFIXES = {".mov", ".mp4", ".m4v", ".avi", ".mkv", ".webm", ".3gp"}
HIDDEN_PREFIXES = ".", "__MACOSX", "@eaDir"
TEMPORARY_FILE_PATTERN = ".physpatch-*.part"
MAX_FILENAME_BYTES = 255
MAX_SHOWN_PATH_LENGTH = 200  # A longer path is truncated in an error message.


def resolve_path(path: PathLike) -> Path:
    """Return the absolute path with symbolic links resolved.

    Unlike `Path.resolve`, this does not raise an exception for a symbolic link loop.
    """
    return Path(os.path.realpath(path))


def require_existing_path(path: PathLike) -> Path:
    """Return `path` as a `Path`, or raise a `UserError` if it is missing or inaccessible."""
    path = Path(path)
    with wrap_errors(f"Cannot open {path}", "Check the path and its permissions.", OSError):
        try:
            path.stat()
        except FileNotFoundError:
            raise UserError(f"{path} does not exist.\nCheck the path.") from None
    return path


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory` whose names have none of `HIDDEN_PREFIXES`."""
    with wrap_errors(f"Cannot open {directory}", "Check its permissions.", OSError):
        entries = sorted(directory.iterdir())
    return [entry for entry in entries if not entry.name.startswith(HIDDEN_PREFIXES)]


def compute_file_digest(file: Path) -> str:
    """Return the hexadecimal SHA-256 of the content of `file`."""
    hint = "Check that it is a regular file with read permission."
    with wrap_errors(f"Cannot read {file}", hint, OSError), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def require_empty_directory(directory: PathLike, ignored_name: str = "") -> Path:
    """Return the `out` directory as a `Path`, if it is empty or can be created.

    Nothing is created, so commands call this before they start any work.

    Args:
        directory: The value of the `out` option.
        ignored_name: The name of an entry that the directory may contain.
    """
    path = Path(directory)
    ignored_names = ".DS_Store", ignored_name
    with _wrap_output_path_errors(path):
        if path.is_dir() and any(entry.name not in ignored_names for entry in path.iterdir()):
            raise UserError(
                f"{path} is not empty.\nChoose a new or empty directory for {format_option('out')}."
            )
        _require_writable_directory(path)
    return path


def require_new_file(file: PathLike, *suffixes: str) -> Path:
    """Return the `out` file as a `Path`, if it does not exist and can be created.

    Args:
        file: The value of the `out` option.
        suffixes: The permitted suffixes, in lower case. By default, any is permitted.
    """
    path = Path(file)
    if suffixes and path.suffix.lower() not in suffixes:
        raise UserError(
            f"{format_option('out', path)} has the wrong suffix.\n"
            f"Use a file name that ends in {' or '.join(suffixes)}."
        )
    with _wrap_output_path_errors(path):
        if path.exists():
            raise UserError(
                f"{path} already exists.\n"
                f"Delete it, or choose another path for {format_option('out')}."
            )
        _require_writable_directory(path.parent)
    return path


def _wrap_output_path_errors(path: Path) -> AbstractContextManager[None]:
    return wrap_errors(
        f"Cannot use {str(path)[:MAX_SHOWN_PATH_LENGTH]}",
        f"Choose another path for {format_option('out')}.",
        OSError,
    )


def _require_writable_directory(directory: Path) -> None:
    """Raise an exception unless `directory` is writable or can be created with its parents."""
    candidates = directory, *directory.absolute().parents
    nearest_existing = next(path for path in candidates if path.exists() or path.is_symlink())
    if not (nearest_existing.is_dir() and os.access(nearest_existing, os.W_OK)):
        raise UserError(
            f"{nearest_existing} is not a writable directory.\n"
            f"Choose another path for {format_option('out')}."
        )
    if any(len(os.fsencode(part)) > MAX_FILENAME_BYTES for part in directory.parts):
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))


def find_unused_path(path: Path, is_used: Callable[[Path], bool] = Path.exists) -> Path:
    """Return the first of `path`, NAME-2, NAME-3 and so on for which `is_used` is false."""
    candidate = path
    counter = 1
    while is_used(candidate):
        counter += 1
        candidate = path.with_stem(f"{path.stem}-{counter}")
    return candidate


def wrap_write_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context that converts an `OSError` to a `UserError` about writing `path`."""
    return wrap_errors(f"Cannot write {path}", "Check the disk space and permissions.", OSError)


def write_atomically(path: Path, content: bytes | str, *, replace: bool = False) -> Path:
    """Write `content` to a temporary file, rename that to `path`, and return `path`.

    Missing parent directories are created.

    Args:
        path: The destination.
        content: Bytes, or text to encode as UTF-8.
        replace: Allow an existing file to be replaced. Use it only for files that physpatch wrote.
    """
    temporary_file = path.with_name(TEMPORARY_FILE_PATTERN.replace("*", uuid4().hex))
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_file.write_bytes(content.encode() if isinstance(content, str) else content)
            if not replace:
                require_new_file(path)
            return temporary_file.replace(path)
        finally:
            temporary_file.unlink(missing_ok=True)
