"""The directory layouts of YOLO and COCO datasets."""

import re
from pathlib import Path

from physpatch.errors import UserError
from physpatch.io.class_files import read_class_names

IMAGES_DIRECTORY = "images"
YOLO_LABELS_DIRECTORY = "labels"
YOLO_CLASS_FILENAMES = "data.yaml", "dataset.yaml", "classes.txt"
COCO_FILENAME_PATTERNS = "*annotations*.json", "instances*.json", "annotations/instances*.json"
SPLIT_NAME_PATTERN = re.compile(r"(train|val|valid|validation|test)\d*", re.IGNORECASE)


def find_image_directory(root: Path, *, has_other_annotations: bool) -> Path:
    """Return `root/images` if annotations are beside that directory, and otherwise `root`.

    Raises:
        UserError: If the COCO files beside `root/images` are empty or ambiguous, unless
            `has_other_annotations`.
    """
    image_directory = root / IMAGES_DIRECTORY
    if not image_directory.is_dir():
        return root
    if find_annotation_path(image_directory):
        return image_directory
    coco_files = _list_coco_files(root)
    if coco_files and not has_other_annotations:
        names = ", ".join(sorted(file.name for file in coco_files))
        raise UserError(
            f"{root} must have exactly one COCO file with boxes, but has: {names}.\n"
            f"Keep one that annotates its images, or pass {image_directory} to use no labels."
        )
    return image_directory if coco_files else root


def find_annotation_path(image_directory: Path) -> Path | None:
    """Return the COCO file or the directory of YOLO files for `image_directory`, if it has one.

    YOLO files are in the `labels` counterpart of `images` or `images/SPLIT`, or else beside the
    images and a `classes.txt`. A COCO file is among the images, or beside `images`.
    """
    directory = image_directory.absolute()
    coco_directories = [directory]
    yolo_directories = [directory] if (directory / "classes.txt").is_file() else []
    if directory.name == IMAGES_DIRECTORY:
        coco_directories.append(directory.parent)
        yolo_directories.append(directory.with_name(YOLO_LABELS_DIRECTORY))
    elif directory.parent.name == IMAGES_DIRECTORY:
        yolo_directories.append(directory.parent.with_name(YOLO_LABELS_DIRECTORY) / directory.name)
    for candidate in yolo_directories:
        if any(file.name != "classes.txt" for file in candidate.rglob("*.txt")):
            return candidate
    coco_files = {
        file
        for candidate in coco_directories
        for file in _list_coco_files(candidate)
        if b'"bbox"' in file.read_bytes()
    }
    return coco_files.pop() if len(coco_files) == 1 else None


def read_yolo_class_names(annotation_path: Path) -> tuple[str, ...]:
    """Return the names that are stored with a directory of YOLO files, or none."""
    if not annotation_path.is_dir():
        return ()
    # The dataset's root is two levels above `labels/SPLIT` or `SPLIT/labels`.
    for directory in annotation_path, *annotation_path.absolute().parents[:2]:
        for filename in YOLO_CLASS_FILENAMES:
            if (directory / filename).is_file():
                return tuple(read_class_names(directory / filename))
    return ()


def is_split_name(name: str) -> bool:
    """Return whether a directory's name is that of a split, such as `val2017`, not of a class."""
    return SPLIT_NAME_PATTERN.fullmatch(name) is not None


def _list_coco_files(directory: Path) -> set[Path]:
    return {file for pattern in COCO_FILENAME_PATTERNS for file in directory.glob(pattern)}
