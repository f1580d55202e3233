"""`augment`: write a training set with patches on the user's images, under their true labels."""

from physpatch.config import DEFAULT_OPTIMIZATION
from physpatch.errors import UserError, format_option
from physpatch.hardening.augmentation import validate_labels, write_augmented_dataset
from physpatch.hardening.random_sticker import PatchSources, RandomSticker
from physpatch.io.datasets import find_images
from physpatch.io.files import PathLike, Paths, require_empty_directory
from physpatch.io.output_directory import PROGRESS_DIRECTORY
from physpatch.schemas.attacks import AugmentationResult


def augment(
    images: Paths,
    *,
    stickers: PatchSources,
    out: PathLike,
    copies: int = 1,
    seed: int = DEFAULT_OPTIMIZATION.seed,
) -> AugmentationResult:
    """Write each image to its class directory: clean, with a patch, and with unmodified artwork.

    This is occlusion augmentation. `harden` trains a model to resist new patches.

    Args:
        images: A labelled dataset on disk, as `attack` takes it.
        stickers: Runs or audits. Each copy uses one of their patches at random.
        out: An empty or new output directory.
        copies: The number of copies of each image with a patch, and also with the artwork.
        seed: The seed for the choice of patch and its view.

    Example:
        >>> physpatch.augment("train", stickers="audits/v1", out="train-stickers").written
    """
    if copies < 1:
        raise UserError(f"{format_option('copies', copies)} is out of range.\nUse 1 or more.")
    items = find_images(images)
    output_directory = require_empty_directory(out, ignored_name=PROGRESS_DIRECTORY)
    validate_labels(items)
    transform = RandomSticker(stickers)
    return write_augmented_dataset(items, transform, output_directory, copy_count=copies, seed=seed)
