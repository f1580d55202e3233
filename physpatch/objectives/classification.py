"""Objectives for single-label and multi-label classifiers, which output `(B, classes)` logits."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from physpatch.objectives.base import expand_classes


@dataclass(frozen=True)
class Misclassification:
    """Succeeds if the top-1 class is `target`, or without a target, any class except `label`."""

    label: int | Tensor
    target: int | Tensor | None = None

    def compute_margin(self, output: Tensor, *, soft: bool = False) -> Tensor:
        """Return the logit margin to the best other class, or if `soft`, to all other classes."""
        index = _get_class_index(output, self.label if self.target is None else self.target)
        other_logits = output.scatter(-1, index, -torch.inf)
        competing_logit = other_logits.logsumexp(-1) if soft else other_logits.amax(-1)
        margin = output.gather(-1, index)[..., 0] - competing_logit
        return -margin if self.target is None else margin

    def compute_paper_loss(self, output: Tensor) -> Tensor:
        label_logit = _select_logits(output, self.label)
        if self.target is None:
            return label_logit
        return label_logit - _select_logits(output, self.target)

    def with_object_boxes(self, boxes: Tensor) -> Self:
        return self

    def with_labels(self, labels: Tensor) -> Self:
        return replace(self, label=labels)


@dataclass(frozen=True)
class LabelFlip:
    """Succeeds if the logit of `target` is positive, or without a target, `label`'s is negative."""

    label: int | Tensor
    target: int | Tensor | None = None

    def compute_margin(self, output: Tensor, *, soft: bool = False) -> Tensor:
        if self.target is None:
            return -_select_logits(output, self.label)
        return _select_logits(output, self.target)

    def compute_paper_loss(self, output: Tensor) -> Tensor:
        return -self.compute_margin(output)

    def with_object_boxes(self, boxes: Tensor) -> Self:
        return self

    def with_labels(self, labels: Tensor) -> Self:
        return replace(self, label=labels)


def _get_class_index(logits: Tensor, classes: int | Tensor) -> Tensor:
    """Return the `(B, 1)` index of each image's class in `(B, classes)` logits."""
    return expand_classes(classes, logits.shape[:-1], logits.device)[..., None]


def _select_logits(logits: Tensor, classes: int | Tensor) -> Tensor:
    return logits.gather(-1, _get_class_index(logits, classes))[..., 0]
