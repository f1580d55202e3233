"""A validated dataset for digital attacks, with its model, labels, target and mask."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from physpatch.attacks.base import AttackBatch, require_classifier
from physpatch.device import get_inference_batch_size
from physpatch.errors import UserError
from physpatch.imaging.conversion import to_batch
from physpatch.io.datasets import DatasetItem
from physpatch.io.fingerprints import compute_checksum, compute_fingerprint
from physpatch.io.images import read_mask
from physpatch.io.photos import map_in_threads
from physpatch.io.sources import ImageSource, compute_source_digest
from physpatch.models.ensemble import Ensemble
from physpatch.models.manifest import build_model_manifest
from physpatch.objectives.base import is_adversarial
from physpatch.objectives.predictions import create_class_label, decode_predictions
from physpatch.objectives.registry import create_objective, validate_normalization
from physpatch.runs.attacks.inputs import read_model_input, validate_mask
from physpatch.runs.datasets.labels import (
    LabelMapping,
    compute_near_chance_limit,
    get_class_index,
    require_accuracy_above_chance,
    resolve_labels,
    sample_items,
)
from physpatch.schemas.attacks import AttackStatus, UnreadableFile
from physpatch.schemas.records import ClassLabel, Rate

# These three limits apply to the CPU. They scale with the device's inference batch size.
MAX_BATCH_SIZE = 64
MAX_BATCH_PIXELS = 8 * 224**2
MAX_DIFFUSION_BATCH_PIXELS = 224**2
VALIDATION_BATCH_SIZE = 8


class LoadedChunk(NamedTuple):
    """A chunk of dataset items after decoding.

    Attributes:
        items: The readable items, in the order of `batch`.
        batch: Their images and labels on the model's device, or None if no item is readable.
        unreadable_files: The other items, each with its error.
    """

    items: list[DatasetItem]
    batch: AttackBatch | None
    unreadable_files: list[UnreadableFile]


class AttackDataset:
    """The images to attack. The constructor validates the inputs, and writes nothing.

    Args:
        items: The images, with the labels from their directories or from `labels.csv`.
        model: The classifiers to attack.
        label: A class that overrides the label of every image.
        target: The target class, or None for an untargeted attack.
        mask: An image that is white where pixels are editable.
        seed: Combined with each image's pixels to seed its generator.
        limit: The maximum number of items. They are selected at even intervals.
    """

    def __init__(
        self,
        items: list[DatasetItem],
        model: Ensemble,
        *,
        label: str | int | None,
        target: str | int | None,
        seed: int,
        mask: ImageSource | None = None,
        limit: int | None = None,
    ) -> None:
        require_classifier(model)
        self.model = model
        self.seed = seed
        self.mask = None if mask is None else read_mask(mask)
        if self.mask is not None:
            validate_mask(self.mask, items, model.preprocessing)
        self._require_readable_item(items)

        self._label_mapping: LabelMapping = {}
        self.label: int | None = None
        self.target: ClassLabel | None = None
        if label is None:
            self.model, self._label_mapping = resolve_labels(items, model)
        if target is not None:
            classes = self.model.classes
            self.target = create_class_label(classes.find_index(target), classes)
        if label is not None:
            self.label = int(create_objective(model, label, target).label)

        item_count = min(limit or len(items), len(items))
        self.items = [items[index * len(items) // item_count] for index in range(item_count)]
        self._digests = {item: _compute_item_digest(item) for item in self.items}
        self._duplicates = _find_duplicates(self._digests)

    @property
    def has_labels(self) -> bool:
        """Whether every label comes from the user, and none from the model's prediction."""
        return self.label is not None or all(item.has_label for item in self.items)

    def build_manifest(self) -> dict[str, Any]:
        """Return the entries that must be unchanged for an attack on this dataset to resume."""
        named_digests = [(item.name, digest) for item, digest in self._digests.items()]
        item_labels = [item.label or item.class_index for item in self.items]
        return {
            "images": compute_checksum(*named_digests),
            **build_model_manifest(self.model),
            "classes": compute_checksum(self.model.classes),
            "label": [self.label, compute_checksum(*item_labels, self._label_mapping)],
            "target": self.target.index if self.target else None,
            "mask": compute_fingerprint(self.mask),
            "seed": self.seed,
        }

    def prepare_model(self) -> None:
        """Replace `model` with a copy that is prepared for gradients, and check its accuracy.

        Raises:
            UserError: If the gradient check or the normalisation check fails, or if the clean
                accuracy on a sample of the images is near chance.
        """
        min_accuracy = compute_near_chance_limit(len(self.model.classes))
        unique_items = [item for item in self.items if item not in self._duplicates]
        outcomes: list[bool] = []
        for _, batch in self._sample_batches(unique_items):
            if not outcomes:
                self.model = self.model.prepare_gradients(batch.images)
                validate_normalization(self.model, batch.images, batch.labels)
            outcomes += batch.is_correct(self.model.predict(batch.images)).all(0).tolist()
            lower_bound, _ = Rate.from_outcomes(outcomes).interval
            if lower_bound > min_accuracy:
                return
        require_accuracy_above_chance(Rate.from_outcomes(outcomes), len(self.model.classes))

    def get_batch_size(self, uses_diffusion: bool) -> int:
        """Return the number of images in a batch, from the input size and the model's device."""
        width, height = self.model.preprocessing.size
        max_pixels = MAX_DIFFUSION_BATCH_PIXELS if uses_diffusion else MAX_BATCH_PIXELS
        cpu_batch_size = min(max(max_pixels // (width * height), 1), MAX_BATCH_SIZE)
        device_factor = get_inference_batch_size(self.model.device) // get_inference_batch_size(
            torch.device("cpu")
        )
        return cpu_batch_size * device_factor

    def read_chunk(self, items: Sequence[DatasetItem]) -> LoadedChunk:
        """Decode `items` in parallel. An unlabelled image is labelled with its prediction."""
        images: dict[DatasetItem, Image.Image] = {}
        masks = []
        unreadable_files = []
        for item, result in zip(items, map_in_threads(self._read_item, items), strict=True):
            if isinstance(result, UnreadableFile):
                unreadable_files.append(result)
            else:
                images[item], mask = result
                masks.append(mask)
        if not images:
            return LoadedChunk([], None, unreadable_files)

        readable_items = list(images)
        image_batch = to_batch(images.values()).to(self.model.device)
        batch = AttackBatch(
            images=image_batch,
            labels=self._resolve_labels(readable_items, image_batch),
            target=self.target.index if self.target else None,
            mask=(to_batch(masks) >= 0.5).to(image_batch),
            seed=self.seed,
            model=self.model,
        )
        return LoadedChunk(readable_items, batch, unreadable_files)

    def get_statuses(
        self, items: Sequence[DatasetItem], batch: AttackBatch, clean_outputs: list[Any]
    ) -> list[AttackStatus]:
        """Return, for each image, "attacked" or the reason for skipping it.

        An image is attacked only if it is not a duplicate, every member classifies it correctly,
        and it does not already satisfy the objective.
        """
        is_correct = batch.is_correct(clean_outputs).all(0).tolist()
        is_target = is_adversarial(batch.objective, clean_outputs).tolist()
        statuses: list[AttackStatus] = []
        for index, item in enumerate(items):
            if item in self._duplicates:
                statuses.append("a copy of another")
            elif not is_correct[index]:
                statuses.append("already wrong")
            elif is_target[index]:
                statuses.append("already the target")
            else:
                statuses.append("attacked")
        return statuses

    def _require_readable_item(self, items: list[DatasetItem]) -> None:
        """Raise the last item's error if no item can be read."""
        for item in items:
            try:
                read_model_input(item, self.mask, self.model.preprocessing)
                return
            except UserError:
                if item is items[-1]:
                    raise

    def _sample_batches(
        self, items: list[DatasetItem]
    ) -> Iterator[tuple[list[DatasetItem], AttackBatch]]:
        """Yield the readable images of a deterministic random sample of `items`, in batches."""
        sample = sample_items(items)
        for start in range(0, len(sample), VALIDATION_BATCH_SIZE):
            chunk = self.read_chunk(sample[start : start + VALIDATION_BATCH_SIZE])
            if chunk.batch is not None:
                yield chunk.items, chunk.batch

    def _read_item(self, item: DatasetItem) -> tuple[Image.Image, Image.Image] | UnreadableFile:
        """Return the preprocessed image and mask, or an error that contains no absolute path."""
        try:
            return read_model_input(item, self.mask, self.model.preprocessing)
        except UserError as error:
            return item.describe_read_error(error)

    def _get_label(self, item: DatasetItem) -> int | None:
        if self.label is not None:
            return self.label
        return get_class_index(item, self._label_mapping)

    def _resolve_labels(self, items: list[DatasetItem], images: Tensor) -> Tensor:
        labels = [self._get_label(item) for item in items]
        if None in labels:
            predictions = decode_predictions(self.model, self.model.predict(images))
            labels = [
                prediction.index if label is None else label
                for label, prediction in zip(labels, predictions, strict=True)
            ]
        return torch.tensor(labels, device=images.device)


def get_attacked_indices(statuses: Sequence[AttackStatus]) -> list[int]:
    return [index for index, status in enumerate(statuses) if status == "attacked"]


def _compute_item_digest(item: DatasetItem) -> str:
    try:
        return compute_source_digest(item.source)
    except UserError:
        # The results list this file as unreadable when its batch is read.
        return item.source.name


def _find_duplicates(digests: dict[DatasetItem, str]) -> set[DatasetItem]:
    """Return the items that have the same digest as an earlier item."""
    first_items: dict[str, DatasetItem] = {}
    for item, digest in digests.items():
        first_items.setdefault(digest, item)
    return set(digests) - set(first_items.values())
