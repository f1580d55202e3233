"""Validation of the labels, masks and callables that callers of the tensor attacks pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from physpatch.attacks.base import AttackedModel, ClassificationLoss
from physpatch.errors import UserError, wrap_errors
from physpatch.imaging.validation import ImageTransform, describe_value
from physpatch.models.base import GradientMode
from physpatch.models.classes import ClassNames


def parse_class_indices(
    values: Tensor | Sequence[int], keyword: str, images: Tensor, class_count: int
) -> Tensor:
    """Return one valid class index for each of `images`, as a new tensor on their device."""
    hint = f"Pass an integer tensor of shape ({len(images)},): one class index for each image."
    with wrap_errors(f"{keyword} is not a tensor of class indices", hint):
        indices = torch.as_tensor(values)
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise UserError(f"{keyword} has dtype {indices.dtype}.\n{hint}")
    if indices.shape != (len(images),):
        raise UserError(f"{keyword} has shape {tuple(indices.shape)}.\n{hint}")
    minimum, maximum = torch.stack(indices.long().aminmax()).tolist()
    if minimum < 0 or maximum >= class_count:
        raise UserError(
            f"{keyword} contains {minimum if minimum < 0 else maximum}, but the model has "
            f"{class_count} classes.\nUse indices from 0 to {class_count - 1}."
        )
    return indices.to(images.device, torch.long, copy=True)


def parse_mask(mask: object, images: Tensor) -> Tensor:
    """Return `mask` as `(B, 1, H, W)` zeros and ones, with the device and dtype of `images`."""
    batch_size, _, height, width = images.shape
    hint = f"Pass a tensor of shape ({batch_size} or 1, 1, {height}, {width}), with 1 for editable."
    if not isinstance(mask, Tensor):
        raise UserError(f"mask has type {type(mask).__name__}.\n{hint}")
    if mask.shape not in ((1, 1, height, width), (batch_size, 1, height, width)):
        raise UserError(f"mask has shape {tuple(mask.shape)}.\n{hint}")
    minimum, maximum = torch.stack(mask.detach().float().aminmax()).tolist()
    if not 0 <= minimum <= maximum <= 1:
        raise UserError(f"mask has values from {minimum:.4g} to {maximum:.4g}.\n{hint}")
    if maximum < 0.5:
        raise UserError(f"mask has no editable pixel: its maximum is {maximum:.4g}.\n{hint}")
    return (mask >= 0.5).to(images).expand(batch_size, -1, -1, -1)


def wrap_loss(loss: ClassificationLoss) -> ClassificationLoss:
    """Return `loss` with a check of its result's shape and of its connection to the logits."""

    def compute_checked_loss(logits: Tensor, classes: Tensor) -> Tensor:
        losses = loss(logits, classes)
        if not isinstance(losses, Tensor) or losses.shape not in ((), (1,), classes.shape):
            raise UserError(
                f"loss returned {describe_value(losses)}.\n"
                "Return a scalar tensor, or one value for each image."
            )
        if logits.requires_grad and not losses.requires_grad:
            raise UserError("loss has no gradient.\nRemove its detach, argmax or NumPy operations.")
        return losses

    return compute_checked_loss


@dataclass(frozen=True)
class TransformedModel:
    """An `AttackedModel` that applies `transform` to its input, in every pass."""

    model: AttackedModel
    transform: ImageTransform

    @property
    def task(self) -> str:
        return self.model.task

    @property
    def classes(self) -> ClassNames:
        return self.model.classes

    def forward(self, images: Tensor, /, gradient_mode: GradientMode = "fast") -> list[Any]:
        # The transform may modify its argument in place.
        return self.model.forward(self.transform(images.clone()), gradient_mode)

    @torch.no_grad()
    def predict(self, images: Tensor, /) -> list[Any]:
        return self.model.predict(self.transform(images.clone()))

    def require_finite_passes(self) -> None:
        self.model.require_finite_passes()
