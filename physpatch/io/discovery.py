"""Discovery of input photos and videos in directories, with a warning for whatever is skipped."""

import json
import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import overload

from physpatch.errors import UserError, wrap_errors
from physpatch.formatting import decode_filename
from physpatch.io.files import (
    HIDDEN_PREFIXES,
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    Paths,
    resolve_path,
)
from physpatch.io.sources import (
    ImageSource,
    SourceLike,
    canonicalize_source,
    is_video,
    require_existing_sources,
)

log = logging.getLogger(__name__)

# Each record that a command writes maps to a key that it contains and a file that is beside it.
OUTPUT_RECORDS = {
    "results.json": ("success_rate", "report.html"),
    "run.json": ("success_rate", "patch.png"),
    "audit.json": ("objects", "report.html"),
}
UNFINISHED_OUTPUT_FILES = ".progress/plan.json", ".progress/lock"
# These hold annotations and metadata. Any other skipped file may be an image, so it is reported.
SIDECAR_SUFFIXES = {
    *(".json", ".csv", ".tsv", ".txt", ".xml", ".yaml", ".yml", ".toml", ".md", ".html", ".py"),
    *(".aae", ".xmp", ".db", ".ini", ".cache"),
}
MAX_REPORTED_PATHS = 10  # The limit applies to each reason separately.
LIVE_PHOTO_SUFFIXES = {".mov", ".mp4"}
MAX_LIVE_PHOTO_DURATION_S = 4


def is_output_directory(directory: Path) -> bool:
    """Return whether `directory` contains a command's results, finished or not."""
    if any((directory / name).is_file() for name in UNFINISHED_OUTPUT_FILES):
        return True
    return any(
        (directory / sibling_name).is_file() and _is_record(directory / name, key)
        for name, (key, sibling_name) in OUTPUT_RECORDS.items()
    )


def is_scene_directory(directory: Path) -> bool:
    """Return whether `capture` wrote `directory`. Its photos are valid input."""
    return _is_record(directory / "scene.json", "photos")


def _is_record(file: Path, key: str) -> bool:
    """Return whether `file` is a versioned JSON object that contains `key`.

    Other tools use the same file names, so only the content identifies a physpatch record.
    """
    try:
        document = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(document, dict) and {"format_version", key} <= document.keys()


class DirectoryScanner:
    """Lists the files with `suffixes` below `root`, as torchvision's ImageFolder does.

    It follows symbolic links, and records each entry that it skips for `log_skipped`.
    """

    def __init__(self, root: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> None:
        self._root = root
        self._suffixes = suffixes
        self._skipped_by_reason: dict[str, list[Path]] = {}

    def list_entries(self, directory: Path) -> tuple[list[Path], list[Path]]:
        """Return the sorted input files and input subdirectories directly in `directory`."""
        files = []
        subdirectories = []
        with wrap_errors(f"Cannot open {directory}", "Check its permissions.", OSError):
            for entry in sorted(directory.iterdir()):
                if entry.name.startswith(HIDDEN_PREFIXES):
                    if self._contains_media(entry):
                        self.record_skipped(entry, "hidden")
                elif not entry.is_dir():
                    if entry.suffix.lower() in self._suffixes:
                        files.append(entry)
                    elif not entry.exists():
                        self.record_skipped(entry, "broken symbolic link")
                    elif entry.suffix.lower() not in SIDECAR_SUFFIXES:
                        self.record_skipped(entry, "unsupported file type")
                elif self._is_link_cycle(entry):
                    self.record_skipped(entry, "symbolic link to a parent directory")
                elif is_output_directory(entry):
                    self.record_skipped(entry, "physpatch output")
                else:
                    subdirectories.append(entry)
        return files, subdirectories

    def list_files_recursively(self, directory: Path) -> list[Path]:
        """Return the files in `directory`, followed by those of each subdirectory in turn."""
        files, subdirectories = self.list_entries(directory)
        for subdirectory in subdirectories:
            files += self.list_files_recursively(subdirectory)
        return files

    def exclude_scenes(self, subdirectories: Sequence[Path]) -> list[Path]:
        """Remove the output of `capture`, which contains copies of the photos beside it."""
        scenes = list(filter(is_scene_directory, subdirectories))
        for scene in scenes:
            self.record_skipped(scene, "physpatch output")
        return [directory for directory in subdirectories if directory not in scenes]

    def record_skipped(self, path: Path, reason: str) -> None:
        self._skipped_by_reason.setdefault(reason, []).append(path)

    def log_skipped(self) -> None:
        """Log one warning for each reason, with the skipped paths relative to the root."""
        for reason, paths in self._skipped_by_reason.items():
            names = [path.relative_to(self._root).as_posix() for path in paths]
            listing = ", ".join(names[:MAX_REPORTED_PATHS])
            if len(names) > MAX_REPORTED_PATHS:
                listing += f" and {len(names) - MAX_REPORTED_PATHS} more"
            log.warning(decode_filename(f"Skipped in {self._root} ({reason}): {listing}"))

    def _is_link_cycle(self, directory: Path) -> bool:
        if not directory.is_symlink():
            return False
        target = resolve_path(directory)
        ancestors = (self._root / parent for parent in directory.relative_to(self._root).parents)
        return any(resolve_path(ancestor).is_relative_to(target) for ancestor in ancestors)

    def _contains_media(self, entry: Path) -> bool:
        """Return whether `entry` is a file with one of the suffixes, or directly contains one."""
        paths = entry.glob("*") if entry.is_dir() else [entry]
        # An AppleDouble file, such as `._a.jpg`, has an image's suffix but only holds metadata.
        return any(
            path.suffix.lower() in self._suffixes and not path.name.startswith("._")
            for path in paths
        )


@overload
def find_media(
    sources: Paths, other_sources: Sequence[ImageSource] = (), *, recursive: bool = False
) -> list[Path]: ...


@overload
def find_media(
    sources: SourceLike | Iterable[SourceLike],
    other_sources: Sequence[ImageSource] = (),
    *,
    recursive: bool = False,
) -> list[ImageSource]: ...


def find_media(
    sources: SourceLike | Iterable[SourceLike],
    other_sources: Sequence[ImageSource] = (),
    *,
    recursive: bool = False,
) -> Sequence[ImageSource]:
    """Return `sources` without duplicates, with each directory replaced by its photos and videos.

    A subdirectory that contains media is never skipped silently. It must be listed in `sources`
    or `other_sources`, unless `recursive` is set.

    Args:
        sources: Files, directories or in-memory images.
        other_sources: The command's other inputs, which may be subdirectories of `sources`.
        recursive: Include subdirectories, as ImageFolder does for a class directory.
    """
    existing_sources = require_existing_sources(sources)
    listed_paths = resolve_listed_paths([*existing_sources, *other_sources])
    unique_media: dict[ImageSource, ImageSource] = {}
    for source in existing_sources:
        media: Sequence[ImageSource] = [source]
        if isinstance(source, Path) and source.is_dir():
            media = _scan_media_directory(source, listed_paths, recursive)
        for entry in media:
            unique_media.setdefault(canonicalize_source(entry), entry)
    return list(unique_media.values())


def resolve_listed_paths(sources: Iterable[ImageSource]) -> list[Path]:
    """Return the paths among `sources`, absolute and with symbolic links resolved."""
    return [resolve_path(source) for source in sources if isinstance(source, Path)]


def exclude_listed_directories(
    directories: Sequence[Path], listed_paths: Sequence[Path]
) -> list[Path]:
    """Return those of `directories` that neither equal nor contain one of `listed_paths`."""
    return [
        directory
        for directory in directories
        if not any(path.is_relative_to(resolve_path(directory)) for path in listed_paths)
    ]


def make_unlisted_subdirectory_error(directory: Path, subdirectory: Path) -> UserError:
    """Return the error for a subdirectory whose images would otherwise be ignored."""
    return UserError(
        f"{directory} has images in its subdirectory {subdirectory.name}, which would be ignored.\n"
        "Specify that subdirectory as well, move it elsewhere, or specify individual files."
    )


def _scan_media_directory(
    directory: Path, listed_paths: Sequence[Path], recursive: bool
) -> list[Path]:
    scanner = DirectoryScanner(directory, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    files, subdirectories = scanner.list_entries(directory)
    if not recursive:
        subdirectories = exclude_listed_directories(subdirectories, listed_paths)
    if files:
        subdirectories = scanner.exclude_scenes(subdirectories)
    for subdirectory in subdirectories:
        nested_files = scanner.list_files_recursively(subdirectory)
        if recursive:
            files += nested_files
        elif files and nested_files:
            raise make_unlisted_subdirectory_error(directory, subdirectory)

    clips = _find_live_photo_clips(files)
    for clip in clips:
        scanner.record_skipped(clip, "Live Photo clip")
    scanner.log_skipped()
    if not files:
        raise UserError(
            f"{directory} contains no photos or videos.\n"
            "Specify the directory that directly contains them."
        )
    return [file for file in files if file not in clips]


def _find_live_photo_clips(files: Sequence[Path]) -> list[Path]:
    """Return the short videos that have a photo's name, and therefore duplicate that photo."""
    photo_stems = {file.with_suffix("") for file in files if not is_video(file)}
    candidates = [
        file
        for file in files
        if file.suffix.lower() in LIVE_PHOTO_SUFFIXES and file.with_suffix("") in photo_stems
    ]
    if not candidates:
        return []
    # The import loads FFmpeg, which image datasets do not need.
    from physpatch.io.video import read_declared_duration

    return [file for file in candidates if read_declared_duration(file) < MAX_LIVE_PHOTO_DURATION_S]
