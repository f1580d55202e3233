"""The training and validation images of `harden`, which are decoded one batch at a time."""

import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from physpatch.device import get_inference_batch_size
from physpatch.eot.backgrounds import compute_stored_short_side
from physpatch.errors import UserError
from physpatch.imaging.conversion import composite_on_white, to_batch
from physpatch.io.datasets import DatasetItem
from physpatch.io.images import read_image
from physpatch.io.photos import map_in_threads
from physpatch.io.tables import LABELS_FILENAME
from physpatch.models.ensemble import Ensemble
from physpatch.progress import track_progress
from physpatch.runs.datasets.labels import LabelMapping, get_class_index
from physpatch.schemas.attacks import UnreadableFile
from physpatch.schemas.records import Rate


def require_labels(items: Sequence[DatasetItem]) -> None:
    for item in items:
        if not item.has_label:
            raise UserError(
                f"{item.source.name} has no label.\n"
                f"Pass the parent of the class directories, or add a {LABELS_FILENAME}."
            )


@dataclass(frozen=True)
class ImageSplit:
    """The readable images of one split.

    Attributes:
        labels: `(N,)` class indices, on the CPU.
        checksums: A checksum of each image's pixels, as the model receives them.
        excluded_count: The number of images that were omitted for being in another split.
    """

    model: Ensemble
    items: list[DatasetItem]
    labels: Tensor
    checksums: list[int]
    unreadable_files: list[UnreadableFile]
    excluded_count: int

    @classmethod
    def from_items(
        cls,
        items: Sequence[DatasetItem],
        model: Ensemble,
        mapping: LabelMapping,
        title: str,
        excluded_checksums: Collection[int] = (),
    ) -> Self:
        """Decode every item once, so that a bad file cannot interrupt the training."""

        def inspect_item(item: DatasetItem) -> int | UnreadableFile:
            try:
                pixels = _read_input_image(item, model).tobytes()
            except UserError as error:
                return item.describe_read_error(error)
            return zlib.crc32(pixels) << 32 | zlib.adler32(pixels)

        usable_items, checksums, unreadable_files = [], [], []
        results = map_in_threads(inspect_item, items)
        for item, result in zip(track_progress(items, title), results, strict=True):
            if isinstance(result, UnreadableFile):
                unreadable_files.append(result)
            elif result not in excluded_checksums:
                usable_items.append(item)
                checksums.append(result)
        if len(unreadable_files) == len(items):
            raise UserError(f"{unreadable_files[0].error}\nNo other image is readable either.")
        labels = torch.tensor([get_class_index(item, mapping) for item in usable_items])
        excluded_count = len(items) - len(usable_items) - len(unreadable_files)
        return cls(model, usable_items, labels, checksums, unreadable_files, excluded_count)

    def __len__(self) -> int:
        return len(self.items)

    def read_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `(B, 3, H, W)` images and the labels at `indices`, on the model's device."""
        items = [self.items[index] for index in indices.tolist()]
        images = to_batch(map_in_threads(lambda item: _read_input_image(item, self.model), items))
        return images.to(self.model.device), self.labels[indices].to(self.model.device)

    def measure_accuracy(self, predict: Callable[[Tensor], Tensor]) -> Rate:
        """Return the accuracy of `predict`, which maps a batch of images to logits."""
        correct_count = 0
        for indices in torch.arange(len(self)).split(get_inference_batch_size(self.model.device)):
            images, labels = self.read_batch(indices)
            correct_count += int((predict(images).argmax(1) == labels).sum())
        return Rate.from_counts(correct_count, len(self))


def _read_input_image(item: DatasetItem, model: Ensemble) -> Image.Image:
    photo = read_image(item.source, min_side_px=compute_stored_short_side(model.preprocessings))
    return model.preprocessing.transform_image(composite_on_white(photo))
