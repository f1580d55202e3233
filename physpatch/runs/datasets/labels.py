"""The mapping from a dataset's labels to a model's class indices."""

import logging
import random
from collections.abc import Sequence
from contextlib import suppress

from physpatch.errors import UserError, format_option
from physpatch.imaging.conversion import composite_on_white
from physpatch.io.datasets import DatasetItem, list_class_directories
from physpatch.io.images import read_image
from physpatch.io.tables import LABELS_FILENAME
from physpatch.models.classes import ClassNames
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.predictions import decode_predictions
from physpatch.schemas.records import Rate

log = logging.getLogger(__name__)

MAX_SAMPLE_SIZE = 128  # This many images suffice to check the labels and the clean accuracy.
# An accuracy is near chance below this fraction of the interval from chance to 100%.
NEAR_CHANCE_FRACTION = 0.1
LOGGED_CLASS_COUNT = 4

LabelMapping = dict[str, int]  # It maps a label name in the dataset to a class index.


def resolve_labels(items: Sequence[DatasetItem], model: Ensemble) -> tuple[Ensemble, LabelMapping]:
    """Return `model`, with the dataset's class names if it has none, and the labels' mapping."""
    _validate_class_indices(items, len(model.classes))
    mappings = _list_label_mappings(items, model.classes)
    mapping = mappings[0] if len(mappings) == 1 else _select_mapping(mappings, items, model)
    return _apply_dataset_class_names(model, mapping), mapping


def get_class_index(item: DatasetItem, mapping: LabelMapping) -> int | None:
    return mapping.get(item.label or "", item.class_index)


def sample_items(items: Sequence[DatasetItem]) -> list[DatasetItem]:
    """Return a deterministic random sample of at most `MAX_SAMPLE_SIZE` items."""
    return random.Random(0).sample(items, min(len(items), MAX_SAMPLE_SIZE))


def compute_near_chance_limit(class_count: int) -> float:
    return 1 / class_count + NEAR_CHANCE_FRACTION * (1 - 1 / class_count)


def require_accuracy_above_chance(accuracy: Rate, class_count: int) -> None:
    """Raise `UserError` if a classifier's clean `accuracy` shows that it is misconfigured."""
    # The upper bound prevents a rejection that is based on too few images.
    _, upper_bound = accuracy.interval
    is_near_chance = accuracy.success_rate < compute_near_chance_limit(class_count)
    if is_near_chance and upper_bound < (1 + 1 / class_count) / 2:
        raise UserError(
            f"Only {round(accuracy.success_rate * accuracy.n)} of {accuracy.n} clean images are "
            "classified correctly, which is near chance.\n"
            f"Check the labels, the order of {format_option('classes')}, and "
            f"{format_option('normalize')}."
        )


def _list_label_mappings(items: Sequence[DatasetItem], classes: ClassNames) -> list[LabelMapping]:
    """Return the possible mappings from the dataset's labels to class indices.

    The literal mapping reads each label as a class name, synset or index. A model without class
    names may instead use the order of a YOLO dataset's names, or the lexicographic order of
    torchvision's `ImageFolder`, in which "10" precedes "2". The literal mapping comes first if it
    is valid.
    """
    labels = sorted({label for item in items for label in item.all_labels})
    sorted_mapping = None
    if not classes.has_names:
        if 0 < len(items[0].class_names) <= len(classes):
            return [{name: index for index, name in enumerate(items[0].class_names)}]
        sorted_mapping = _find_sorted_mapping(items, labels, len(classes))
    try:
        literal_mapping = {label: _find_class_index(label, classes) for label in labels}
    except UserError as error:
        if sorted_mapping is not None:
            return [sorted_mapping]
        cause, _, hint = str(error).partition("\n")
        origin = f"A class directory or a row of {LABELS_FILENAME}"
        if items[0].annotations:
            origin = "An annotation's category"
        raise UserError(f"{origin} is not a valid label. {cause}\n{hint}") from None
    if sorted_mapping is None or sorted_mapping == literal_mapping:
        return [literal_mapping]
    return [literal_mapping, sorted_mapping]


def _select_mapping(
    mappings: Sequence[LabelMapping], items: Sequence[DatasetItem], model: Ensemble
) -> LabelMapping:
    """Return the mapping that agrees with most predictions on a sample of `items`."""
    predictions = []
    for item in sample_items(items):
        photo = None
        with suppress(UserError):  # The command reports an unreadable file when it reads them all.
            photo = composite_on_white(read_image(item.source))
        if photo:
            (prediction,) = decode_predictions(model, model.predict(model.preprocess([photo])))
            predictions.append((item, prediction.index))

    def count_agreements(mapping: LabelMapping) -> int:
        return sum(get_class_index(item, mapping) == index for item, index in predictions)

    return max(mappings, key=count_agreements)


def _find_sorted_mapping(
    items: Sequence[DatasetItem], labels: list[str], class_count: int
) -> LabelMapping | None:
    """Return `ImageFolder`'s mapping, or None if it cannot have `class_count` classes."""
    for directory_names in (
        list_class_directories(items, include_hidden=True),
        list_class_directories(items),
        set(),
    ):
        names = sorted({*labels, *directory_names})
        if len(names) == class_count:
            return {name: index for index, name in enumerate(names)}
    return None


def _find_class_index(label: str, classes: ClassNames) -> int:
    """Return the index for `label`. A numeric class name takes precedence over an index."""
    if label.isdecimal() and label in classes.descriptions:
        return classes.descriptions.index(label)
    return classes.find_index(label)


def _validate_class_indices(items: Sequence[DatasetItem], class_count: int) -> None:
    """Require each integer label of a torch dataset to be one of the model's classes."""
    for item in items:
        if item.class_index is not None and not 0 <= item.class_index < class_count:
            raise UserError(
                f"{item.source} has the label {item.class_index}, but the model has "
                f"{class_count} classes.\nUse labels from 0 to {class_count - 1}."
            )


def _apply_dataset_class_names(model: Ensemble, mapping: LabelMapping) -> Ensemble:
    """Return `model` with the dataset's labels as class names, if it has no class names."""
    is_identity = all(label == str(index) for label, index in mapping.items())
    if model.classes.has_names or is_identity or len(mapping) != len(model.classes):
        return model
    names = sorted(mapping, key=lambda label: mapping[label])
    log.info(
        "The model has no class names. Assuming that its class order is %s, ...",
        ", ".join(names[:LOGGED_CLASS_COUNT]),
    )
    return model.with_classes(ClassNames(tuple(names)))
