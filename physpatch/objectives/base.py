"""The interface of an attack objective, and its evaluation on an ensemble's outputs."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

OutputT_contra = TypeVar("OutputT_contra", contravariant=True)

# This stands for the label of an objective that gets its labels from `with_labels`, or whose
# margin depends only on its target.
UNKNOWN_LABEL = -1


class Objective(Protocol[OutputT_contra]):
    """Defines when a model's output is adversarial."""

    @property
    def label(self) -> int | Tensor:
        """The true class: one index, or a `(B,)` tensor with one index per image."""

    @property
    def target(self) -> int | Tensor | None:
        """The target class in the same form as `label`, or None for an untargeted attack."""

    def compute_margin(self, output: OutputT_contra, *, soft: bool = False) -> Tensor:
        """Return the `(B,)` margins in logits, which are positive where the attack succeeds.

        Args:
            output: One model's output for a batch.
            soft: Whether to replace each maximum by a log-sum-exp, which is smoother to optimise.
        """

    def compute_paper_loss(self, output: OutputT_contra) -> Tensor:
        """Return the `(B,)` losses that the Diff-PGD paper minimises."""

    def with_object_boxes(self, boxes: Tensor) -> "Objective[OutputT_contra]":
        """Return the objective for images whose objects are in `boxes`.

        Args:
            boxes: `(B, 4)` xyxy boxes in fractions of the image. A row is NaN if it is unknown.
        """

    def with_labels(self, labels: Tensor) -> "Objective[OutputT_contra]":
        """Return the objective for images whose true classes are the `(B,)` `labels`."""


def expand_classes(classes: int | Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    """Broadcast one class index, or a `(B,)` tensor of them, to an index tensor on `device`."""
    if isinstance(classes, Tensor):
        return classes.to(device).expand(shape)
    return torch.full(shape, classes, dtype=torch.long, device=device)


def compute_margins(
    objective: Objective[Any], outputs: Sequence[Any], *, soft: bool = False
) -> Tensor:
    """Return the `(models, B)` margins of an ensemble's `outputs`."""
    return torch.stack([objective.compute_margin(output, soft=soft) for output in outputs])


def compute_success_rate(margins: Sequence[float]) -> float:
    """Return the fraction of positive `margins`, or 0 if there are none."""
    return sum(margin > 0 for margin in margins) / max(len(margins), 1)


def is_adversarial(objective: Objective[Any], outputs: Sequence[Any]) -> Tensor:
    """Return a `(B,)` mask of the images on which the attack succeeds against every model."""
    return (compute_margins(objective, outputs) > 0).all(0)
