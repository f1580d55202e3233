"""Construction of the objective for a model's task."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from physpatch.errors import UserError, format_option
from physpatch.models.base import ModelInputs
from physpatch.models.ensemble import Ensemble
from physpatch.models.normalization_check import check_normalization, has_uncertain_normalization
from physpatch.objectives.base import UNKNOWN_LABEL, Objective
from physpatch.objectives.classification import LabelFlip, Misclassification
from physpatch.objectives.detection import Disappearance

OBJECTIVES: dict[str, Callable[[int | Tensor, int | Tensor | None], Objective[Any]]] = {
    "classify": Misclassification,
    "multi-label": LabelFlip,
    "detect": Disappearance,
}


def create_task_objective(
    task: str, label: int | Tensor, target: int | Tensor | None = None
) -> Objective[Any]:
    """Return the objective for a `Model.task`, from class indices."""
    return OBJECTIVES[task](label, target)


def create_objective(
    model: Ensemble, label: str | int | None, target: str | int | None = None
) -> Objective[Any]:
    """Return the objective for `model`, from user-specified class names or indices.

    Args:
        label: None selects `UNKNOWN_LABEL`.
    """
    classes = model.classes
    label_index = UNKNOWN_LABEL if label is None else classes.find_index(label)
    target_index = None if target is None else classes.find_index(target)
    if target_index == label_index:
        raise UserError(
            f"{format_option('target', target)} is the object's true class "
            f"('{classes.get_name(label_index)}').\n"
            "Choose another class, or omit the option for an untargeted attack."
        )
    return create_task_objective(model.task, label_index, target_index)


def validate_normalization(
    model: Ensemble, inputs: ModelInputs, label: int | Tensor, *, are_clean: bool = True
) -> None:
    """Raise `UserError` if a member needs another normalisation to predict `label` on `inputs`.

    Args:
        label: The true class: one index, or one index per image.
        are_clean: False if the images may show a patch.
    """
    objective = create_task_objective(model.task, label)

    def is_correct(output: Any) -> Tensor:
        return objective.compute_margin(output) <= 0

    for member, images in model.iter_member_inputs(inputs):
        if member.task == "detect":  # Accuracy is meaningless if boxes are decoded incorrectly.
            member.validate_outputs(images)
        if has_uncertain_normalization(member):
            check_normalization(member, images, is_correct, are_clean=are_clean)
