"""Reading of bounding boxes from YOLO text files or a COCO JSON file."""

import json
import unicodedata
from collections import defaultdict
from operator import attrgetter
from pathlib import Path, PureWindowsPath

from physpatch.config import Region
from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.io.files import PathLike, require_existing_path
from physpatch.io.sources import ImageSource, is_video
from physpatch.schemas.records import Annotation

BOX_TOLERANCE = 0.05  # Annotation tools let a box extend slightly beyond the image.
BOX_DECIMALS = 4
YOLO_HINT = "Write each row as: class x_center y_center width height, in fractions of the photo."
COCO_HINT = "Use a COCO file with images (file_name, width, height) and annotations (bbox)."

PathKey = tuple[str, ...]  # The NFC-normalised components of a path, from the file name upwards.


class AnnotationIndex:
    """The annotations of the `boxes` option, looked up by photo.

    Args:
        path: A COCO JSON file, a YOLO text file, or a directory of YOLO text files.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = require_existing_path(path)
        self._coco_annotations: dict[PathKey, list[Annotation]] = {}
        self._yolo_files: dict[PathKey, Path] = {}
        if self.path.suffix.lower() == ".json":
            self._coco_annotations = _read_coco(self.path)
        else:
            files = self.path.rglob("*.[tT][xX][tT]") if self.path.is_dir() else [self.path]
            self._yolo_files = {
                _make_key(file.absolute().with_suffix("").parts): file for file in files
            }
        self._keys_by_name: dict[str, list[PathKey]] = defaultdict(list)
        for key in (*self._coco_annotations, *self._yolo_files):
            self._keys_by_name[key[0]].append(key)

    def find_annotations(self, photo: ImageSource) -> tuple[Annotation, ...]:
        """Return the annotations of the entry that shares the longest path suffix with `photo`.

        Raises:
            UserError: `photo` is a video, has no box, or matches several entries equally well.
        """
        if is_video(photo):
            raise UserError(
                f"{format_option('boxes')} cannot annotate the video {photo.name}.\n"
                "Extract its frames with `physpatch capture`, and annotate those."
            )
        annotations = self.read_annotations(photo)
        if not annotations:
            raise UserError(
                f"{format_option('boxes', self.path.name)} has no box for {photo.name}.\n"
                f"Annotate every photo, or omit {format_option('boxes')}."
            )
        return annotations

    def read_annotations(self, photo: ImageSource) -> tuple[Annotation, ...]:
        """Return the annotations of `photo`, largest first. It may have none."""
        key = self._find_key(photo)
        annotations = self._read_entry(key) if key else []
        return tuple(sorted(annotations, key=attrgetter("area"), reverse=True))

    def _find_key(self, photo: ImageSource) -> PathKey | None:
        path = photo.absolute() if isinstance(photo, Path) else Path(photo.name)
        photo_key = _make_key((path if self._coco_annotations else path.with_suffix("")).parts)
        candidates = [
            key
            for key in self._keys_by_name.get(photo_key[0], [])
            if not _belongs_to_sibling(key, photo)
        ]
        depth = 1
        while len(candidates) > 1 and depth <= len(photo_key):
            depth += 1
            deeper_matches = [key for key in candidates if key[:depth] == photo_key[:depth]]
            if not deeper_matches:
                raise UserError(
                    f"{format_option('boxes', self.path.name)} has {len(candidates)} entries for "
                    f"{photo.name}.\nPut the annotations in the same subdirectories as the photos."
                )
            candidates = deeper_matches
        return candidates[0] if candidates else None

    def _read_entry(self, key: PathKey) -> list[Annotation]:
        if self._coco_annotations:
            return self._coco_annotations[key]
        return _read_yolo(self._yolo_files[key])


def _make_key(parts: tuple[str, ...]) -> PathKey:
    return tuple(unicodedata.normalize("NFC", part) for part in reversed(parts))


def _belongs_to_sibling(key: PathKey, photo: ImageSource) -> bool:
    """Return whether `key` is for a photo with the same name in a sibling directory."""
    if not isinstance(photo, Path):
        return False
    directory = photo.absolute().parent
    if len(key) < 2 or key[1] == _make_key(directory.parts)[0]:
        return False
    return (directory.parent / key[1] / photo.name).exists()


def _read_yolo(file: Path) -> list[Annotation]:
    annotations = []
    with wrap_errors(f"Cannot read the boxes in {file.name}", YOLO_HINT):
        for line_number, line in enumerate(file.read_text("utf-8-sig").splitlines(), 1):
            fields = line.split()
            if not fields:
                continue
            if len(fields) not in (5, 6):  # A sixth field is a detector's confidence.
                raise ValueError(f"line {line_number} has {len(fields)} fields, not 5")
            class_index, x, y, width, height = map(float, fields[:5])
            box = _clip_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
            annotations.append(Annotation(category=int(class_index), box=box))
    return annotations


def _read_coco(file: Path) -> dict[PathKey, list[Annotation]]:
    entries: dict[PathKey, list[Annotation]] = defaultdict(list)
    with wrap_errors(f"Cannot read the boxes in {file.name}", COCO_HINT):
        document = json.loads(file.read_bytes())
        images = {image["id"]: image for image in document["images"]}
        names = {category["id"]: category["name"] for category in document.get("categories", [])}
        for annotation in document["annotations"]:
            image = images[annotation["image_id"]]
            left, top, width, height = annotation["bbox"]
            if not (width and height):
                continue
            box = (
                left / image["width"],
                top / image["height"],
                (left + width) / image["width"],
                (top + height) / image["height"],
            )
            category = str(names.get(annotation.get("category_id"), "")).strip()
            key = _make_key(PureWindowsPath(image["file_name"]).parts)
            entries[key].append(Annotation(category=category, box=_clip_box(box)))
    return entries


def _clip_box(box: Region) -> Region:
    """Return `box` clipped to [0, 1]. Raise a `ValueError` if it is empty or far outside that."""
    is_in_range = all(-BOX_TOLERANCE <= edge <= 1 + BOX_TOLERANCE for edge in box)
    left, top, right, bottom = (round(min(max(edge, 0), 1), BOX_DECIMALS) for edge in box)
    if not (is_in_range and left < right and top < bottom):
        edges = ", ".join(f"{edge:.3g}" for edge in box)
        raise ValueError(f"the box with edges {edges} is empty or outside the range 0 to 1")
    return left, top, right, bottom
