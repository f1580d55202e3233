"""Output directories: a lock admits one process, and a manifest determines what may resume."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from physpatch.config import VERSION
from physpatch.errors import UserError, format_option
from physpatch.io.files import (
    TEMPORARY_FILE_PATTERN,
    require_empty_directory,
    wrap_write_errors,
    write_atomically,
)
from physpatch.io.fingerprints import is_same_signature
from physpatch.schemas.migrations import (
    MANIFEST_FORMAT_VERSION,
    require_current_manifest,
    require_supported_version,
)

PROGRESS_DIRECTORY = ".progress"
MANIFEST_FILENAME = "plan.json"
LOCK_FILENAME = "lock"
STAGING_DIRECTORY = "incomplete"

VERSION_KEY = "physpatch version"
# The models' signatures are compared with a tolerance, as their last digits vary by processor.
SIGNATURES_KEY = "signatures"


def is_resumable(directory: Path) -> bool:
    """Return whether `directory` contains a manifest."""
    # Unlike `Path.is_file`, this returns False for an invalid path instead of raising an error.
    return os.path.isfile(directory / PROGRESS_DIRECTORY / MANIFEST_FILENAME)  # noqa: PTH113


def require_resumable(directory: Path) -> Path:
    """Return `directory` if it is new, empty or has a manifest. Otherwise raise a `UserError`."""
    if is_resumable(directory):
        return directory
    return require_empty_directory(directory, ignored_name=PROGRESS_DIRECTORY)


@contextmanager
def reserve_directory(directory: Path) -> Iterator[None]:
    """Create and lock an empty output directory for a command that cannot be resumed."""
    with _lock_directory(directory):
        require_empty_directory(directory, ignored_name=PROGRESS_DIRECTORY)
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete a lock file while it is held.
                (directory / PROGRESS_DIRECTORY / LOCK_FILENAME).unlink()
                (directory / PROGRESS_DIRECTORY).rmdir()


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose entries move to the empty `directory` on success.

    A failure, such as a full disk, therefore leaves no partial output that looks complete.
    """
    staging_directory = directory / PROGRESS_DIRECTORY / STAGING_DIRECTORY
    with reserve_directory(directory):
        shutil.rmtree(staging_directory, ignore_errors=True)  # A killed process leaves one.
        try:
            with wrap_write_errors(directory):
                staging_directory.mkdir()
                yield staging_directory
                for entry in list(staging_directory.iterdir()):
                    entry.rename(directory / entry.name)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its lock. Raise a `UserError` if another process holds it."""
    progress_directory = directory / PROGRESS_DIRECTORY
    with ExitStack() as stack:
        with wrap_write_errors(directory):
            progress_directory.mkdir(parents=True, exist_ok=True)
            try:
                # The operating system releases the lock when the process exits or is killed.
                stack.enter_context(FileLock(progress_directory / LOCK_FILENAME, timeout=0))
            except Timeout:
                raise UserError(
                    f"Another physpatch process is writing to {directory}.\n"
                    f"Wait for it to finish, or choose another path for {format_option('out')}."
                ) from None
        yield


class OutputDirectory:
    """The output directory of a resumable command.

    Construction writes nothing. It raises a `UserError` unless the directory is new, is empty, or
    has a manifest that equals `manifest`.

    Args:
        path: The value of the `out` option.
        manifest: JSON-serialisable values for every input that affects the results, with the
            models' signatures under `SIGNATURES_KEY`. An error names the keys that differ.
    """

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path = path
        self.progress_directory = path / PROGRESS_DIRECTORY
        self._manifest_file = self.progress_directory / MANIFEST_FILENAME
        versions = {"format_version": MANIFEST_FORMAT_VERSION, VERSION_KEY: VERSION}
        # The round trip converts tuples to lists, as they are in a stored manifest.
        self._manifest: dict[str, Any] = json.loads(json.dumps(versions | manifest))
        self._validate_manifest()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create and lock the directory, and write the manifest if it is new.

        Enter this after all inputs are validated and loaded, so that invalid input creates nothing.
        """
        self._validate_manifest()
        with _lock_directory(self.path):
            self._validate_manifest()  # Another process may have written one before the lock.
            # A process that was killed during a write leaves a temporary file.
            for temporary_file in self.path.rglob(TEMPORARY_FILE_PATTERN):
                temporary_file.unlink()
            if not self._manifest_file.exists():
                write_atomically(self._manifest_file, json.dumps(self._manifest))
            yield

    def _validate_manifest(self) -> None:
        require_resumable(self.path)
        if not self._manifest_file.exists():
            return
        stored_manifest = json.loads(self._manifest_file.read_bytes())
        self._require_same_version(stored_manifest)
        if changed_keys := _find_changed_keys(stored_manifest, self._manifest):
            names = " and ".join(map(_format_manifest_key, changed_keys))
            raise UserError(
                f"{self.path} contains results for different {names}.\nChoose a new directory for "
                f"{format_option('out')}, or repeat the original command to resume it."
            )

    def _require_same_version(self, stored_manifest: Mapping[str, Any]) -> None:
        """Reject another version's directory, whose checkpoints and results may be incompatible."""
        stored_version = stored_manifest.get(VERSION_KEY)
        if stored_version not in (None, VERSION):
            raise UserError(
                f"{self.path} was written by physpatch {stored_version}, and this is physpatch "
                f"{VERSION}, which cannot resume it.\nIts files are intact. Use physpatch "
                f"{stored_version} to resume it, or choose a new directory for "
                f"{format_option('out')}."
            )
        require_supported_version(stored_manifest, MANIFEST_FORMAT_VERSION, self._manifest_file)
        require_current_manifest(stored_manifest, self.path)


def _find_changed_keys(
    stored_manifest: Mapping[str, Any], manifest: Mapping[str, Any]
) -> list[str]:
    """Return the keys whose values differ, or "models" if only the signatures differ."""
    keys = {**manifest, **stored_manifest}  # An option that is now omitted is only in the latter.
    changed_keys = [
        key
        for key in keys
        if key != SIGNATURES_KEY and stored_manifest.get(key) != manifest.get(key)
    ]
    if changed_keys:
        return changed_keys
    stored_signatures = stored_manifest.get(SIGNATURES_KEY, [])
    return [] if is_same_signature(stored_signatures, manifest[SIGNATURES_KEY]) else ["models"]


def _format_manifest_key(key: str) -> str:
    """Return a key that is spelled as a command-line option in the active interface's syntax."""
    if key.startswith("--"):
        return format_option(key.removeprefix("--").replace("-", "_"))
    return key
