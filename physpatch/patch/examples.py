"""Rendered views with the model's predictions, to illustrate a score."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from PIL import Image
from torch import Tensor

from physpatch.eot.params import TransformParams
from physpatch.eot.pipeline import EOTPipeline, ViewObjects
from physpatch.imaging.conversion import to_image
from physpatch.models.base import ModelInputs
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import Objective, expand_classes, is_adversarial
from physpatch.objectives.predictions import decode_detections, format_predictions
from physpatch.objectives.registry import create_task_objective
from physpatch.patch.problem import map_view_batches
from physpatch.schemas.records import Detection

EXAMPLE_COUNT = 12


@dataclass(frozen=True)
class Example:
    """One scored view, for a report."""

    image: Image.Image  # the first model's input
    label: int
    detections: list[Detection]  # the first model's, which are empty for a classifier
    predictions: list[str]  # one for each model
    is_adversarial: bool
    is_misclassified: bool  # whether the untargeted objective is met
    clean: "Example | None" = None  # for a detector, the same view without the patch


def render_examples(
    model: Ensemble,
    objective: Objective[Any],
    eot: EOTPipeline,
    patch_rgba: Tensor,
    views: TransformParams,
) -> list[Example]:
    """Return the first of `views`. A detector gets half as many, each with its clean view."""

    def render_views(patch_rgba: Tensor | None, count: int) -> list[Example]:
        create_examples = partial(_create_examples, model, objective)
        batches = map_view_batches(create_examples, model, eot, patch_rgba, views[:count])
        return list(chain.from_iterable(batches))

    if model.task != "detect":
        return render_views(patch_rgba, EXAMPLE_COUNT)
    patched_examples = render_views(patch_rgba, EXAMPLE_COUNT // 2)
    clean_examples = render_views(None, EXAMPLE_COUNT // 2)
    return [
        replace(example, clean=clean_example)
        for example, clean_example in zip(patched_examples, clean_examples, strict=True)
    ]


def _create_examples(
    model: Ensemble, objective: Objective[Any], inputs: ModelInputs, objects: ViewObjects
) -> list[Example]:
    outputs = model.predict(inputs)
    objective = objects.bind_objective(objective)
    untargeted_objective = objects.bind_objective(
        create_task_objective(model.task, objective.label)
    )
    successes = is_adversarial(objective, outputs).tolist()
    errors = is_adversarial(untargeted_objective, outputs).tolist()
    labels = expand_classes(objective.label, (len(successes),), objects.boxes.device).tolist()
    detections = decode_detections(model, outputs[0])
    member_predictions = [format_predictions(model, output) for output in outputs]
    _, images = next(model.iter_member_inputs(inputs))
    return [
        Example(
            image=to_image(image),
            label=labels[index],
            detections=detections[index] if detections else [],
            predictions=[predictions[index] for predictions in member_predictions],
            is_adversarial=successes[index],
            is_misclassified=errors[index],
        )
        for index, image in enumerate(images)
    ]
