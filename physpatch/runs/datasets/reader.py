"""Streaming a labelled dataset as backgrounds, with the model's result on each clean image."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from PIL import Image

from physpatch.device import get_inference_batch_size
from physpatch.eot.backgrounds import Background, compute_stored_short_side
from physpatch.errors import UserError, format_option
from physpatch.imaging.conversion import downscale_image
from physpatch.io.datasets import DatasetItem
from physpatch.io.fingerprints import compute_checksum
from physpatch.io.images import read_image
from physpatch.io.photos import map_in_threads
from physpatch.models.base import ModelInputs
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import compute_margins, is_adversarial
from physpatch.objectives.predictions import compute_confidences, create_class_label
from physpatch.objectives.registry import create_task_objective, validate_normalization
from physpatch.progress import track_progress
from physpatch.reporting.notes import (
    UNLABELED_IMAGES_NOTE,
    describe_skipped_images,
    describe_unreadable_files,
)
from physpatch.rng import make_generator
from physpatch.runs.clean_predictions import apply_detections, decode_photo_detections
from physpatch.runs.datasets.labels import (
    MAX_SAMPLE_SIZE,
    get_class_index,
    require_accuracy_above_chance,
    resolve_labels,
)
from physpatch.schemas.attacks import UnreadableFile
from physpatch.schemas.records import Rate

CHECKSUM_LENGTH = 8  # in hexadecimal digits

# These are the reasons for skipping an image.
UNREADABLE = "they are unreadable"
DUPLICATE = "they are duplicates"
TRAINED_ON = "the patch was optimised on them"
ALREADY_WRONG = "the model already fails on them without a patch"
ALREADY_TARGET = "they already have the target class"


class DatasetImage(NamedTuple):
    """A decoded image. `background` has its `label`, `is_correct` and any `box`."""

    item: DatasetItem
    background: Background


def compute_image_checksum(background: Background) -> str:
    return f"{background.content_checksum:0{CHECKSUM_LENGTH}x}"


class LabelledDataset:
    """A dataset's items with their class indices. It holds no decoded image.

    Args:
        label: Selects the images and boxes of one class. An unlabelled image is given that class.

    Attributes:
        model: The model, with the dataset's class names if it had none.
        items: The selected items, in a pseudo-random order, so that any prefix is a fair sample.
    """

    def __init__(
        self, items: Sequence[DatasetItem], model: Ensemble, label: str | int | None = None
    ) -> None:
        self.model, self._mapping = resolve_labels(items, model)
        self._label = None if label is None else self.model.classes.find_index(label)
        self._short_side_px = compute_stored_short_side(model.preprocessings)
        if self._label is not None:
            items = [item for item in items if self.get_label(item) == self._label]
        if not items:
            raise UserError(
                f"The dataset has no image of {format_option('label', label)}.\n"
                "Choose one of its classes, or omit the option."
            )
        order = torch.randperm(len(items), generator=make_generator("dataset order"))
        self.items = [items[index] for index in order.tolist()]

    def get_label(self, item: DatasetItem) -> int | None:
        """Return the class of the item's object, or None if only the model can predict it."""
        if self._label in [self._mapping[label] for label in item.all_labels]:
            return self._label
        return get_class_index(item, self._mapping) if item.has_label else self._label

    def read_photo(self, item: DatasetItem) -> Image.Image:
        """Return the RGB photo, downscaled to the resolution that the model needs."""
        photo = read_image(item.source, min_side_px=self._short_side_px)
        return downscale_image(photo, self._short_side_px)

    def read_background(self, item: DatasetItem) -> Background | UnreadableFile:
        """Return the photo with its label and its largest box of that class."""
        try:
            photo = self.read_photo(item)
        except UserError as error:
            return item.describe_read_error(error)
        label = self.get_label(item)
        matching_boxes = (
            annotation.box
            for annotation in item.annotations
            if not item.is_labelled_by_box or self._mapping[str(annotation.category)] == label
        )
        return Background(item.name, photo, label=label, box=next(matching_boxes, None))

    def compute_checksum(self) -> int:
        """Return a checksum of the items' names, labels and boxes, but not of their pixels."""
        return compute_checksum(
            *((item.name, self.get_label(item), item.annotations) for item in self.items)
        )


class CleanPass:
    """One pass of the model over a dataset, which yields the images that can test a patch.

    An untargeted patch, or one against a detector, needs an image on which the model is correct.

    Args:
        target: The target class, or None for an untargeted attack.
        excluded_checksums: The `compute_image_checksum` of each image to skip.

    Attributes:
        skipped: The number of skipped images for each reason.
        outcomes: The number of images for each `(label, is_correct)`.
    """

    def __init__(
        self,
        dataset: LabelledDataset,
        target: int | None,
        excluded_checksums: Collection[str] = (),
    ) -> None:
        self._dataset = dataset
        self._model = dataset.model
        self._target = target
        self._excluded_checksums = excluded_checksums
        self._seen_digests: set[int] = set()
        self._unreadable_files: list[UnreadableFile] = []
        self._has_predicted_labels = False
        self.skipped: Counter[str] = Counter()
        self.outcomes: Counter[tuple[int, bool]] = Counter()

    @property
    def accuracy(self) -> Rate:
        correct_count = sum(count for (_, is_correct), count in self.outcomes.items() if is_correct)
        return Rate.from_counts(correct_count, self.outcomes.total())

    @property
    def notes(self) -> list[str]:
        notes = describe_skipped_images(self.skipped)
        notes += describe_unreadable_files(self._unreadable_files)
        return [*notes, UNLABELED_IMAGES_NOTE] if self._has_predicted_labels else notes

    def iter_batches(
        self, items: Sequence[DatasetItem], title: str
    ) -> Iterator[list[DatasetImage]]:
        """Yield the usable images among `items`, in non-empty batches.

        Raises:
            UserError: If the model's accuracy is near chance, or no image is usable.
        """
        batch_size = get_inference_batch_size(self._model.device)
        usable_count = 0
        for start in track_progress(range(0, len(items), batch_size), title):
            images = self._read_images(items[start : start + batch_size])
            images = self._select_usable_images(images) if images else []
            is_sample_complete = start + batch_size >= min(MAX_SAMPLE_SIZE, len(items))
            if is_sample_complete and start < MAX_SAMPLE_SIZE and self._model.task == "classify":
                require_accuracy_above_chance(self.accuracy, len(self._model.classes))
            usable_count += len(images)
            if images:
                yield images
        if not usable_count:
            raise UserError(
                f"None of the {len(items)} images can test a patch. {' '.join(self.notes)}\n"
                "Check the labels and the model's options, or use other images."
            )

    def _read_images(self, items: Sequence[DatasetItem]) -> list[DatasetImage]:
        images = []
        results = map_in_threads(self._dataset.read_background, items)
        for item, result in zip(items, results, strict=True):
            if isinstance(result, UnreadableFile):
                self._unreadable_files.append(result)
                self.skipped[UNREADABLE] += 1
            elif compute_image_checksum(result) in self._excluded_checksums:
                self.skipped[TRAINED_ON] += 1
            elif (digest := hash(result.photo.tobytes())) in self._seen_digests:
                self.skipped[DUPLICATE] += 1
            else:
                self._seen_digests.add(digest)
                images.append(DatasetImage(item, result))
        return images

    def _select_usable_images(self, images: Sequence[DatasetImage]) -> list[DatasetImage]:
        model = self._model
        inputs = model.preprocess([image.background.photo for image in images])
        outputs = model.predict(inputs)
        labels = self._resolve_labels(images, outputs)
        if not self.outcomes:
            self._validate_model(inputs, labels)
        backgrounds = self._apply_predictions(
            [image.background for image in images], labels, outputs
        )
        has_target = [False] * len(images)
        if self._target is not None and model.task != "detect":
            objective = create_task_objective(model.task, torch.tensor(labels), self._target)
            has_target = is_adversarial(objective, outputs).tolist()
        needs_correct_image = self._target is None or model.task == "detect"

        usable_images = []
        for index, background in enumerate(backgrounds):
            self.outcomes[labels[index], bool(background.is_correct)] += 1
            if labels[index] == self._target or has_target[index]:
                self.skipped[ALREADY_TARGET] += 1
            elif needs_correct_image and not background.is_correct:
                self.skipped[ALREADY_WRONG] += 1
            else:
                usable_images.append(DatasetImage(images[index].item, background))
        return usable_images

    def _resolve_labels(self, images: Sequence[DatasetImage], outputs: Sequence[Any]) -> list[int]:
        """Return each image's label, or else its top prediction."""
        labels = [image.background.label for image in images]
        self._has_predicted_labels |= None in labels
        predictions = compute_confidences(self._model, outputs).argmax(1).tolist()
        return [
            prediction if label is None else label
            for label, prediction in zip(labels, predictions, strict=True)
        ]

    def _validate_model(self, inputs: ModelInputs, labels: Sequence[int]) -> None:
        self._model.validate_outputs(inputs)
        validate_normalization(self._model, inputs, torch.tensor(labels))

    def _apply_predictions(
        self, backgrounds: Sequence[Background], labels: Sequence[int], outputs: Sequence[Any]
    ) -> list[Background]:
        """Set `label`, and `is_correct` if every member is. A detector fills in a missing box."""
        model = self._model
        backgrounds = [
            replace(background, label=label)
            for background, label in zip(backgrounds, labels, strict=True)
        ]
        if model.task == "detect":
            photo_detections = decode_photo_detections(model, [outputs])
            return [
                apply_detections(
                    background, detections, create_class_label(label, model.classes), None
                )
                for background, detections, label in zip(
                    backgrounds, photo_detections, labels, strict=True
                )
            ]
        objective = create_task_objective(model.task, torch.tensor(labels))
        correct_flags = (compute_margins(objective, outputs) <= 0).all(0).tolist()
        return [
            replace(background, is_correct=is_correct)
            for background, is_correct in zip(backgrounds, correct_flags, strict=True)
        ]
