"""Writing an `ImageFolder` training set with clean and patched copies of each image."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from PIL import Image

from physpatch.errors import UserError
from physpatch.hardening.data import require_labels
from physpatch.hardening.random_sticker import RandomSticker
from physpatch.imaging.conversion import composite_on_white, encode_image
from physpatch.io.datasets import DatasetItem, list_class_directories
from physpatch.io.files import write_atomically
from physpatch.io.images import read_image
from physpatch.io.output_directory import stage_directory
from physpatch.io.photos import map_in_threads
from physpatch.io.tables import LABELS_FILENAME
from physpatch.progress import track_progress
from physpatch.rng import make_generator
from physpatch.schemas.attacks import AugmentationResult, UnreadableFile

JPEG_QUALITY = 95
PATH_SEPARATORS = frozenset("/\\:")


def validate_labels(items: Sequence[DatasetItem]) -> None:
    """Raise `UserError` unless every item has a label that is a valid directory name."""
    require_labels(items)
    for item in items:
        if item.label in (".", "..") or not PATH_SEPARATORS.isdisjoint(str(item.label)):
            raise UserError(
                f"The class '{item.label}' is not a valid directory name.\n"
                f"Rename it in {LABELS_FILENAME}."
            )


def write_augmented_dataset(
    items: Sequence[DatasetItem],
    transform: RandomSticker,
    directory: Path,
    *,
    copy_count: int,
    seed: int,
) -> AugmentationResult:
    """Write each item to its class directory: once clean, and in patched and artwork copies.

    Args:
        items: Images that have passed `validate_labels`.
        copy_count: The number of copies with a patch, and also of copies with the artwork.
    """
    class_names = list_class_directories(items) | {str(item.label) for item in items}
    with stage_directory(directory) as staging_directory:
        write_item = partial(_write_item_copies, transform, staging_directory, copy_count, seed)
        # `zip` advances the progress bar as each worker's result arrives.
        outcomes = zip(
            track_progress(items, "Augmenting"), map_in_threads(write_item, items), strict=True
        )
        unreadable_files = [unreadable for _, unreadable in outcomes if unreadable]
        if len(unreadable_files) == len(items):
            raise UserError(unreadable_files[0].error)
        # `ImageFolder` numbers the sorted directories, so a missing one would shift later labels.
        for class_name in class_names:
            (staging_directory / class_name).mkdir(exist_ok=True)
    image_count = len(items) - len(unreadable_files)
    return AugmentationResult(
        images=image_count, written=image_count * (1 + 2 * copy_count), unreadable=unreadable_files
    )


def _write_item_copies(
    transform: RandomSticker, directory: Path, copy_count: int, seed: int, item: DatasetItem
) -> UnreadableFile | None:
    """Write the copies of `item`, or return the error if it cannot be read."""
    try:
        photo = composite_on_white(read_image(item.source))
    except UserError as error:
        message = str(error).replace(str(item.source), item.source.name)
        return UnreadableFile(file=item.name, error=message)
    generator = make_generator(seed, item.name)
    output_stem = _get_output_stem(item)

    def write_copy(suffix: str, image: Image.Image) -> None:
        jpeg = encode_image(image, "JPEG", quality=JPEG_QUALITY, subsampling=0)
        write_atomically(directory / f"{output_stem}-{suffix}.jpg", jpeg)

    write_copy("clean", photo)
    for copy_index in range(1, copy_count + 1):
        for name, use_artwork in ("sticker", False), ("artwork", True):
            patched = transform.apply_patch(photo, generator, use_artwork=use_artwork)
            write_copy(f"{name}{copy_index}", patched)
    return None


def _get_output_stem(item: DatasetItem) -> Path:
    """Return the item's relative output path, which starts with its class and has no extension."""
    class_name = str(item.label)
    parts = list(PurePosixPath(item.name.removesuffix(".png")).parts)
    if class_name in parts[:-1]:
        parts.remove(class_name)
    return Path(class_name, *parts)
