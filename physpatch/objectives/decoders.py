"""Decoders that convert one model's raw output to confidences and detections."""

from typing import Any, Protocol

import torch
from torch import Tensor

from physpatch.models.detectors.detections import Detections


class OutputDecoder(Protocol):
    """Decodes the output of `Model.predict` for one task."""

    def compute_confidences(self, output: Any) -> Tensor:
        """Return `(B, classes)` confidences in [0, 1]."""

    def get_detections(self, output: Any) -> list[Tensor] | None:
        """Return each image's `(K, 6)` boxes, confidences and classes, or None for a classifier."""


class ClassificationDecoder:
    """Decodes the logits of mutually exclusive classes."""

    def compute_confidences(self, output: Tensor) -> Tensor:
        return output.softmax(1)

    def get_detections(self, output: Tensor) -> None:
        return None


class MultiLabelDecoder(ClassificationDecoder):
    """Decodes the logits of independent labels."""

    def compute_confidences(self, output: Tensor) -> Tensor:
        return output.sigmoid()


class DetectionDecoder:
    """Decodes a detector's output. A class's confidence is that of its best candidate box."""

    def compute_confidences(self, output: list[Detections]) -> Tensor:
        return torch.stack([prediction.logits.amax(0).sigmoid() for prediction in output])

    def get_detections(self, output: list[Detections]) -> list[Tensor]:
        return [prediction.detections for prediction in output if prediction.detections is not None]


DECODERS: dict[str, OutputDecoder] = {
    "classify": ClassificationDecoder(),
    "multi-label": MultiLabelDecoder(),
    "detect": DetectionDecoder(),
}


def get_decoder(task: str) -> OutputDecoder:
    """Return the decoder for a `Model.task`."""
    return DECODERS[task]
