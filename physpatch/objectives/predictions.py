"""Conversion of an ensemble's outputs to the prediction records that results store."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from physpatch.models.classes import ClassNames
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import UNKNOWN_LABEL, Objective, compute_margins
from physpatch.objectives.decoders import get_decoder
from physpatch.objectives.detection import Disappearance
from physpatch.objectives.registry import create_task_objective
from physpatch.schemas import records
from physpatch.schemas.records import ClassLabel, Detection, ObjectiveRecord, Prediction

CONFIDENCE_DECIMALS = 4


def compute_confidences(model: Ensemble, outputs: Sequence[Any]) -> Tensor:
    """Return `(B, classes)` confidences on the CPU, averaged over the members' `outputs`."""
    decoder = get_decoder(model.task)
    return torch.stack([decoder.compute_confidences(output) for output in outputs]).mean(0).cpu()


def get_top_predictions(
    confidences: Tensor, classes: ClassNames, count: int = 1
) -> list[Prediction]:
    """Return the top `count` classes of one image's `(classes,)` confidences."""
    indices = confidences.topk(min(count, len(classes))).indices.tolist()
    return [_create_prediction(confidences, index, classes) for index in indices]


def decode_predictions(model: Ensemble, outputs: Sequence[Any]) -> list[Prediction]:
    """Return the ensemble's top-1 prediction for each image."""
    return [
        get_top_predictions(confidences, model.classes)[0]
        for confidences in compute_confidences(model, outputs)
    ]


def decode_detections(model: Ensemble, output: Any) -> list[list[Detection]] | None:
    """Return each image's detections in one member's `output`, or None for a classifier.

    Detections are in descending order of confidence. Boxes are in fractions of the image.
    """
    batch_detections = get_decoder(model.task).get_detections(output)
    if batch_detections is None:
        return None
    return [_create_detections(detections, model.classes) for detections in batch_detections]


def format_predictions(model: Ensemble, output: Any) -> list[str]:
    """Return a one-line summary for each image in one member's `output`."""
    batch_detections = decode_detections(model, output)
    if batch_detections is None:
        return [prediction.summary for prediction in decode_predictions(model, [output])]
    return [records.format_predictions(detections) for detections in batch_detections]


def evaluate_clean_predictions(
    model: Ensemble, outputs: Sequence[Any], label: int
) -> list[tuple[Prediction, bool]]:
    """Return the prediction for each unpatched image, and whether it is correct.

    An image is correct if the mean untargeted margin is not positive. Its prediction is then
    `label`, even if a detector or a multi-label model scores another class higher.
    """
    objective = create_task_objective(model.task, label)
    correct_flags = (compute_margins(objective, outputs).mean(0) <= 0).tolist()
    batch_confidences = compute_confidences(model, outputs)
    results = []
    for confidences, is_correct in zip(batch_confidences, correct_flags, strict=True):
        index = label if is_correct else int(confidences.argmax())
        results.append((_create_prediction(confidences, index, model.classes), is_correct))
    return results


def find_majority_class(confidences: Tensor) -> int:
    """Return the most frequent top-1 class of `(B, classes)`. Mean confidence breaks ties."""
    votes = confidences.argmax(1).bincount(minlength=confidences.shape[1])
    return int((votes + confidences.mean(0)).argmax())


def create_class_label(index: int, classes: ClassNames) -> ClassLabel:
    return ClassLabel(index=index, name=classes.get_name(index))


def create_objective_record(objective: Objective[Any], classes: ClassNames) -> ObjectiveRecord:
    """Return the serialisable form of an `objective` whose label is one index or is unknown."""
    label, target = int(objective.label), objective.target
    return ObjectiveRecord(
        label=None if label == UNKNOWN_LABEL else create_class_label(label, classes),
        target=None if target is None else create_class_label(int(target), classes),
        hides=True if isinstance(objective, Disappearance) else None,
    )


def _create_prediction(confidences: Tensor, index: int, classes: ClassNames) -> Prediction:
    confidence = round(float(confidences[index]), CONFIDENCE_DECIMALS)
    return Prediction(index=index, name=classes.get_name(index), confidence=confidence)


def _create_detections(detections: Tensor, classes: ClassNames) -> list[Detection]:
    """Convert `(K, 6)` rows of xyxy box, confidence and class, sorting them by confidence."""
    rows = sorted(detections.tolist(), key=lambda row: -row[4])
    return [
        Detection(
            index=int(index),
            name=classes.get_name(int(index)),
            confidence=round(confidence, CONFIDENCE_DECIMALS),
            box=tuple(box),
        )
        for *box, confidence, index in rows
    ]
