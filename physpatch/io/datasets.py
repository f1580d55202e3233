"""Image datasets: files, class directories, `labels.csv`, and YOLO or COCO annotations."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from physpatch.errors import UserError, format_option
from physpatch.formatting import decode_filename
from physpatch.io.annotations import AnnotationIndex
from physpatch.io.detection_datasets import (
    find_annotation_path,
    find_image_directory,
    is_split_name,
    read_yolo_class_names,
)
from physpatch.io.discovery import (
    DirectoryScanner,
    exclude_listed_directories,
    is_output_directory,
    make_unlisted_subdirectory_error,
    resolve_listed_paths,
)
from physpatch.io.files import HIDDEN_PREFIXES, PathLike
from physpatch.io.sources import (
    ImageSource,
    SourceLike,
    canonicalize_source,
    make_unique_names,
    require_existing_sources,
)
from physpatch.io.tables import LABELS_FILENAME, read_label_table
from physpatch.schemas.attacks import UnreadableFile
from physpatch.schemas.records import Annotation

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class DatasetItem:
    """One image of a dataset.

    Attributes:
        source: The image file or in-memory image.
        name: The relative path of the PNG files that are written for the image.
        label: The name of its class directory, its class in `labels.csv`, or the category of its
            largest box, if it has any of them.
        class_directories: ImageFolder's `classes` for the dataset that contains the image. They
            include empty and hidden directories.
        class_index: Its integer label in a torch dataset, if it has one.
        annotations: Its boxes, largest first. Their categories are labels.
        class_names: The ordered class names of its YOLO dataset, if that has any.
        is_labelled_by_box: Whether `label` is from `annotations`.
    """

    source: ImageSource
    name: str
    label: str | None
    class_directories: tuple[str, ...] = field(default=(), compare=False, repr=False)
    class_index: int | None = None
    annotations: tuple[Annotation, ...] = field(default=(), compare=False)
    class_names: tuple[str, ...] = field(default=(), compare=False, repr=False)
    is_labelled_by_box: bool = False

    @property
    def has_label(self) -> bool:
        return self.label is not None or self.class_index is not None

    @property
    def all_labels(self) -> list[str]:
        """The label of each of the image's objects."""
        if self.is_labelled_by_box:
            return [str(annotation.category) for annotation in self.annotations]
        return [] if self.label is None else [self.label]

    def describe_read_error(self, error: UserError) -> UnreadableFile:
        """Return the record of a failure to read the image. It contains no absolute path."""
        filename = self.source.name
        cause = str(error).splitlines()[0].replace(str(self.source), filename)
        relative_path = Path(self.name).with_name(decode_filename(filename))
        return UnreadableFile(file=relative_path.as_posix(), error=decode_filename(cause))


def find_images(
    sources: SourceLike | Iterable[SourceLike], boxes: PathLike | None = None
) -> list[DatasetItem]:
    """Return every image in `sources` once, in a deterministic order, without decoding any.

    Args:
        sources: Image files, in-memory images, flat directories, directories of classes, or YOLO
            or COCO datasets.
        boxes: The annotations of all the images, which replace those in a dataset's directory.
    """
    existing_sources = require_existing_sources(sources)
    canonical_sources = {canonicalize_source(source): source for source in existing_sources}
    unique_sources = list(canonical_sources.values())
    listed_paths = resolve_listed_paths(unique_sources)
    annotations = None if boxes is None else AnnotationIndex(boxes)
    items: dict[ImageSource, DatasetItem] = {}
    for source, name in zip(unique_sources, make_unique_names(unique_sources), strict=True):
        if isinstance(source, Path) and source.is_dir():
            prefix = name if len(unique_sources) > 1 else ""
            image_directory = find_image_directory(source, has_other_annotations=boxes is not None)
            scanned_items = _scan_dataset(image_directory, prefix, listed_paths)
            if not annotations and (path := find_annotation_path(image_directory)):
                # Text files that match no image are not annotations.
                index = AnnotationIndex(path)
                scanned_items = _attach_annotations(scanned_items, index) or scanned_items
            items |= {item.source: item for item in scanned_items}
        else:
            label = None if isinstance(source, Path) else source.label
            items[source] = (
                DatasetItem(source, name, label=None, class_index=label)
                if isinstance(label, int)
                else DatasetItem(source, name, label)
            )
    named_items = _assign_png_names(list(items.values()))
    if not annotations:
        return named_items
    annotated_items = _attach_annotations(named_items, annotations)
    if not any(item.annotations for item in annotated_items):
        raise UserError(
            f"{format_option('boxes', boxes)} has no box for any of the {len(items)} images.\n"
            "Check that its file names match those of the images."
        )
    return annotated_items


def list_class_directories(
    items: Sequence[DatasetItem], *, include_hidden: bool = False
) -> set[str]:
    """Return the names of the datasets' class directories, including those without images."""
    # A dataset's items share one tuple, so deduplicating by identity visits each dataset once.
    datasets = {id(item.class_directories): item.class_directories for item in items}
    names = {name for directories in datasets.values() for name in directories}
    return {name for name in names if include_hidden or not name.startswith(HIDDEN_PREFIXES)}


def _attach_annotations(items: Sequence[DatasetItem], index: AnnotationIndex) -> list[DatasetItem]:
    """Return the items with their boxes, without those that have neither a box nor a label."""
    class_names = read_yolo_class_names(index.path)
    annotated_items = []
    for item in items:
        annotations = tuple(
            replace(annotation, category=_get_category_label(annotation, class_names))
            for annotation in index.read_annotations(item.source)
        )
        item = replace(item, annotations=annotations)
        if item.has_label and not is_split_name(item.label or ""):
            annotated_items.append(item)
        elif annotations:
            annotated_items.append(
                replace(
                    item,
                    label=str(annotations[0].category),
                    class_directories=(),
                    class_names=class_names,
                    is_labelled_by_box=True,
                )
            )
    skipped_count = len(items) - len(annotated_items)
    if skipped_count and annotated_items:
        log.warning("Skipped %d images that have no box in %s.", skipped_count, index.path.name)
    return annotated_items


def _get_category_label(annotation: Annotation, class_names: Sequence[str]) -> str:
    category = annotation.category
    has_name = isinstance(category, int) and 0 <= category < len(class_names)
    return class_names[int(category)] if has_name else str(category)


def _assign_png_names(items: Sequence[DatasetItem]) -> list[DatasetItem]:
    """Replace each name's suffix by ".png", or append ".png" where replacing would collide.

    `a.jpg` and `A.png` need different output files, even on a case-insensitive file system.
    """
    stems = [Path(item.name).with_suffix("").as_posix() for item in items]
    stem_counts = Counter(stem.casefold() for stem in stems)
    return [
        replace(item, name=f"{stem if stem_counts[stem.casefold()] == 1 else item.name}.png")
        for item, stem in zip(items, stems, strict=True)
    ]


def _scan_dataset(root: Path, prefix: str, listed_paths: Sequence[Path]) -> list[DatasetItem]:
    """Return the images below `root`, each named by `prefix` and its relative path."""
    scanner = DirectoryScanner(root)
    files, subdirectories = scanner.list_entries(root)
    labels: dict[Path, str] = {}
    class_directories: tuple[str, ...] = ()
    if files:
        unlisted_directories = exclude_listed_directories(subdirectories, listed_paths)
        for directory in scanner.exclude_scenes(unlisted_directories):
            if scanner.list_files_recursively(directory):
                raise make_unlisted_subdirectory_error(root, directory)
        if (root / LABELS_FILENAME).is_file():
            labels = read_label_table(root / LABELS_FILENAME, files)
    else:
        labels = _scan_class_directories(scanner, subdirectories)
        files = list(labels)
        class_directories = _list_image_folder_classes(root)
    scanner.log_skipped()
    if not files:
        raise UserError(
            f"{root} contains no images.\nSpecify a directory of images or of class directories."
        )
    return [
        DatasetItem(
            source=file,
            name=Path(prefix, decode_filename(str(file.relative_to(root)))).as_posix(),
            label=labels.get(file),
            class_directories=class_directories,
        )
        for file in files
    ]


def _scan_class_directories(
    scanner: DirectoryScanner, directories: Sequence[Path]
) -> dict[Path, str]:
    """Return the name of the class directory of each image in `directories`."""
    labels: dict[Path, str] = {}
    for directory in directories:
        files = scanner.list_files_recursively(directory)
        labels |= dict.fromkeys(files, directory.name)
        if not files:
            scanner.record_skipped(directory, "no images")
    return labels


def _list_image_folder_classes(root: Path) -> tuple[str, ...]:
    """Return the sorted names of all subdirectories of `root` except physpatch's output."""
    directories = filter(Path.is_dir, root.iterdir())
    return tuple(sorted(path.name for path in directories if not is_output_directory(path)))
