"""The cases of an audit: each object directory, paired with each target class."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from physpatch.errors import UserError, format_option
from physpatch.formatting import decode_filename
from physpatch.io.discovery import DirectoryScanner
from physpatch.io.files import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    PathLike,
    list_visible_entries,
    require_existing_path,
    resolve_path,
)
from physpatch.models.classes import ClassNames
from physpatch.objectives.predictions import create_class_label
from physpatch.schemas.records import ClassLabel

PARENTHESIZED_SUFFIX = re.compile(r"\s*\(.*\)$")


@dataclass(frozen=True)
class AuditCase:
    """One object's directory of photos, and a target class or None."""

    directory: Path
    target: ClassLabel | None

    @property
    def name(self) -> str:
        return unicodedata.normalize("NFC", decode_filename(self.directory.name))

    @property
    def run_path(self) -> str:
        """The default path of this case's run, relative to the audit's directory."""
        suffix = f"-as-{self.target.index}" if self.target else ""
        return f"runs/{self.name}{suffix}"

    def find_label(self, classes: ClassNames) -> int:
        """Return the class that the directory is named after.

        A parenthesised suffix is ignored, so "mug (red)" and "mug (blue)" have the same class.
        """
        try:
            return classes.find_index(self.name)
        except UserError:
            return classes.find_index(PARENTHESIZED_SUFFIX.sub("", self.name))


def list_object_directories(objects: PathLike, output_directory: Path) -> list[Path]:
    """Return the sorted subdirectories of `objects`, and log the entries that are skipped."""
    root = require_existing_path(objects)
    directories = _scan_object_directories(root, output_directory) if root.is_dir() else []
    if not directories:
        raise UserError(
            f"{root} contains no object directories.\n"
            "Pass a directory with one subdirectory of photos per object, named after its class."
        )
    return directories


def create_audit_cases(
    directories: Sequence[Path], targets: Sequence[str | int], classes: ClassNames
) -> list[AuditCase]:
    """Pair each directory with each target except its true class. No targets means untargeted."""
    target_indices = dict.fromkeys(map(classes.find_index, targets))
    target_labels = [create_class_label(index, classes) for index in target_indices]
    if not target_labels:
        return [AuditCase(directory, None) for directory in directories]
    cases = [AuditCase(directory, target) for directory in directories for target in target_labels]
    cases = [case for case in cases if not _is_target_true_class(case, classes)]
    if not cases:
        raise UserError(
            f"{format_option('target', target_labels[0].name)} is the true class of every object.\n"
            "Choose another class."
        )
    return cases


def _scan_object_directories(root: Path, output_directory: Path) -> list[Path]:
    scanner = DirectoryScanner(root)
    images, subdirectories = scanner.list_entries(root)
    for image in images:
        scanner.record_skipped(image, "not in a class directory")
    # A broken symbolic link counts as an object, so that the audit reports it as incomplete.
    broken_links = [entry for entry in list_visible_entries(root) if not entry.exists()]
    directories = []
    for directory in sorted([*subdirectories, *broken_links]):
        if _is_reserved_for_output(directory, output_directory):
            scanner.record_skipped(directory, f"reserved for {format_option('out')}")
        else:
            directories.append(directory)
    scanner.log_skipped()
    return directories


def _is_reserved_for_output(directory: Path, output_directory: Path) -> bool:
    """Return whether `directory` contains `output_directory`, and no input photos or videos."""
    if not resolve_path(output_directory).is_relative_to(resolve_path(directory)):
        return False
    scanner = DirectoryScanner(directory, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    return not (directory.is_dir() and scanner.list_files_recursively(directory))


def _is_target_true_class(case: AuditCase, classes: ClassNames) -> bool:
    try:
        return case.target is not None and case.target.index == case.find_label(classes)
    except UserError:  # The directory's name is not a class. The case's result will report that.
        return False
