"""The model's predictions on the clean photos, which determine the label and the usable photos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image, ImageOps

from physpatch.config import Region
from physpatch.device import get_inference_batch_size
from physpatch.eot.backgrounds import Background
from physpatch.errors import UserError
from physpatch.models.base import ModelInputs
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import Objective
from physpatch.objectives.predictions import (
    compute_confidences,
    create_class_label,
    create_objective_record,
    decode_detections,
    evaluate_clean_predictions,
    find_majority_class,
)
from physpatch.objectives.registry import create_objective, validate_normalization
from physpatch.reporting.notes import describe_misclassified_backgrounds
from physpatch.runs.object_boxes import assign_annotated_box, find_matching_boxes, select_box
from physpatch.schemas.records import ClassLabel, Detection, ObjectiveRecord, Prediction


@dataclass(frozen=True)
class CleanPredictions:
    """The objective, and the model's results on the usable photos.

    A photo is unusable if a detector misses the unpatched object in it.

    Attributes:
        usable_indices: The indices of the usable photos among the input photos.
        backgrounds: Those photos, with `is_correct` and any annotated or detected `box`.
        predictions: The prediction for each of `backgrounds`.
        notes: Warnings about misclassified photos.
    """

    objective: Objective[Any]
    objective_record: ObjectiveRecord
    usable_indices: list[int]
    backgrounds: list[Background]
    predictions: list[Prediction]
    notes: list[str]


def predict_clean_photos(
    backgrounds: Sequence[Background],
    model: Ensemble,
    label: str | int | None,
    target: str | int | None,
    region: Region | None = None,
    *,
    keep_undetected: bool = False,
) -> CleanPredictions:
    """Run `model` on the clean photos, and create the objective.

    Args:
        label: The true class. None selects the prediction for the majority of the photos.
        target: The target class, or None for an untargeted attack.
        region: The patch's region, which selects among several boxes in one photo.
        keep_undetected: Whether photos in which a detector misses the object remain usable.

    Raises:
        UserError: If no photo is usable, or the model's normalisation is wrong.
    """
    batches = _preprocess_batches(_list_clean_photos(backgrounds), model)
    batch_outputs = [model.predict(batch) for batch in batches]
    if label is None:
        confidences = [compute_confidences(model, outputs) for outputs in batch_outputs]
        label = find_majority_class(torch.cat(confidences))
    objective = create_objective(model, label, target)
    record = create_objective_record(objective, model.classes)
    class_label = create_class_label(int(objective.label), model.classes)
    validate_normalization(model, batches[0], objective.label)

    backgrounds = [assign_annotated_box(photo, class_label, region) for photo in backgrounds]
    results = [
        result
        for outputs in batch_outputs
        for result in evaluate_clean_predictions(model, outputs, class_label.index)
    ]
    predictions = [prediction for prediction, _ in results]
    if record.hides:
        photo_detections = decode_photo_detections(model, batch_outputs)
        backgrounds = [
            apply_detections(background, member_detections, class_label, region)
            for background, member_detections in zip(backgrounds, photo_detections, strict=True)
        ]
    else:
        backgrounds = [
            replace(background, is_correct=is_correct)
            for background, (_, is_correct) in zip(backgrounds, results, strict=True)
        ]

    usable_indices = [
        index
        for index, background in enumerate(backgrounds)
        if not record.hides or keep_undetected or _is_usable_for_detector(background)
    ]
    misclassified = list_misclassified_photos(backgrounds, predictions)
    unpatched_count = sum(not background.fingerprint for background in backgrounds)
    if not usable_indices:
        raise UserError(describe_unrecognized_object(record, misclassified, unpatched_count))
    are_excluded = len(usable_indices) < len(backgrounds)
    return CleanPredictions(
        objective=objective,
        objective_record=record,
        usable_indices=usable_indices,
        backgrounds=[backgrounds[index] for index in usable_indices],
        predictions=[predictions[index] for index in usable_indices],
        notes=describe_misclassified_backgrounds(
            misclassified, unpatched_count, record, are_excluded
        ),
    )


def mark_mirrorable_photos(clean: CleanPredictions, model: Ensemble) -> CleanPredictions:
    """Set `can_mirror` on each photo whose prediction a horizontal flip leaves unchanged.

    A mirrored "turn left" sign is another class, so a patch must not be optimised on it.
    """
    mirrored_photos = list(map(ImageOps.mirror, _list_clean_photos(clean.backgrounds)))
    label = int(clean.objective.label)
    mirrored_predictions = [
        prediction
        for batch in _preprocess_batches(mirrored_photos, model)
        for prediction, _ in evaluate_clean_predictions(model, model.predict(batch), label)
    ]
    backgrounds = [
        replace(background, can_mirror=mirrored.index == original.index)
        for background, original, mirrored in zip(
            clean.backgrounds, clean.predictions, mirrored_predictions, strict=True
        )
    ]
    return replace(clean, backgrounds=backgrounds)


def list_misclassified_photos(
    backgrounds: Sequence[Background], predictions: Sequence[Prediction]
) -> list[tuple[str, Prediction]]:
    """Return the name and prediction of each misclassified photo that shows no printed patch."""
    return [
        (background.name, prediction)
        for background, prediction in zip(backgrounds, predictions, strict=True)
        if not (background.fingerprint or background.is_correct)
    ]


def describe_unrecognized_object(
    objective: ObjectiveRecord, misclassified: Sequence[tuple[str, Prediction]], photo_count: int
) -> str:
    """Return the error message for an object that the model misclassifies without a patch."""
    name, prediction = misclassified[0]
    return (
        f"The model does not predict {objective.subject} for {len(misclassified)} of {photo_count} "
        f"unpatched photos, so an attack success rate would be meaningless: it predicts "
        f"{prediction.summary} for {name}.\n"
        "Check the class, or use photos on which the model is correct."
    )


def _list_clean_photos(backgrounds: Sequence[Background]) -> list[Image.Image]:
    return [background.inpainted_photo or background.photo for background in backgrounds]


def _preprocess_batches(photos: Sequence[Image.Image], model: Ensemble) -> list[ModelInputs]:
    batch_size = get_inference_batch_size(model.device)
    return [
        model.preprocess(photos[start : start + batch_size])
        for start in range(0, len(photos), batch_size)
    ]


def decode_photo_detections(
    model: Ensemble, batch_outputs: Sequence[Sequence[Any]]
) -> list[Sequence[list[Detection]]]:
    """Return a detector ensemble's detections, indexed by photo and then by member."""
    photo_detections: list[Sequence[list[Detection]]] = []
    for outputs in batch_outputs:
        member_detections = [decode_detections(model, output) or [] for output in outputs]
        photo_detections += zip(*member_detections, strict=True)
    return photo_detections


def apply_detections(
    background: Background,
    member_detections: Sequence[Sequence[Detection]],
    label: ClassLabel,
    region: Region | None,
) -> Background:
    """Set `is_correct` if every member detects the object, and fill in a missing `box`."""
    member_boxes = [
        find_matching_boxes(detections, label, background.box) for detections in member_detections
    ]
    is_correct = all(member_boxes)
    if is_correct and not background.box:
        box = select_box(member_boxes[0], background, region)
        background = replace(background, box=box, box_source="detected")
    return replace(background, is_correct=is_correct)


def _is_usable_for_detector(background: Background) -> bool:
    """Return whether the object is detected, or a sticker or marker may explain the miss."""
    has_marker_and_box = background.placement and background.box
    return bool(background.is_correct or background.fingerprint or has_marker_and_box)
