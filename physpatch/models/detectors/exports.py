"""The description of an exported detector's output layout, and the module that decodes it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms

from physpatch.device import get_constant
from physpatch.errors import UserError
from physpatch.models.preprocessing import Size
from physpatch.units import NORMALIZATION_PRESETS, NormalizationStatistics

# These extend [0, 1], because a quantised sigmoid can exceed it by one quantisation step.
MIN_SCORE = -1e-3
MAX_SCORE = 1.05
LOGIT_EPSILON = 1e-7

# A decoder maps a batch's 3-D output and the input size to `(B, N, 4)` xyxy boxes in pixels and
# `(B, N, classes)` confidences.
Decoder = Callable[[Tensor, Size], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class RuntimeSettings:
    """The preprocessing and postprocessing of a detector's runtime.

    Attributes:
        threshold: The confidence above which a box is reported.
        nms_iou: The IoU threshold of NMS, or None if the graph outputs final detections.
        centers_image: If False, the image is at the top left of the letterbox.
        size_rounding: Rounds the resized image's width and height.
    """

    threshold: float
    nms_iou: float | None
    max_detections: int = 1000
    class_agnostic_nms: bool = False
    statistics: NormalizationStatistics = NORMALIZATION_PRESETS["none"]
    bgr: bool = False
    centers_image: bool = True
    size_rounding: Callable[[float], int] = round


@dataclass(frozen=True)
class OutputSample:
    """An export's output for one test image, from which its layout is identified.

    Attributes:
        output: The 2-D output, without its batch axis.
        class_count: The number of class names in the options or the metadata, if there are any.
        max_score_count: Set if the metadata declares mask or keypoint columns after the scores.
        candidates: The dense tensor before the graph's TopK or NMS, if the graph has one.
    """

    model_name: str
    output: Tensor
    input_size: Size
    class_count: int | None
    max_score_count: int | None = None
    candidates: Tensor | None = None


@dataclass(frozen=True)
class ExportLayout:
    """How to decode an export's output.

    Attributes:
        defaults: The settings of the family's reference runtime.
        decodes_candidates: True if `decode` takes `OutputSample.candidates` instead of the output.
        has_all_scores: True if every candidate has a score for every class.
    """

    decode: Decoder
    defaults: RuntimeSettings
    decodes_candidates: bool = False
    has_all_scores: bool = True


class ExportedDetector(nn.Module):
    """Adapts an export to the network interface of `Detector`.

    Args:
        network: Returns a list of 3-D tensors. The first is the export's output, and the last is
            the input of `layout.decode`.
        layout: The layout of the export's output.
        settings: The layout's defaults, with the user's options applied.
    """

    def __init__(self, network: nn.Module, layout: ExportLayout, settings: RuntimeSettings) -> None:
        super().__init__()
        self.network = network
        self.layout = layout
        self.settings = settings

    def forward(self, images: Tensor, postprocess: bool = False) -> list[Tensor]:
        height, width = images.shape[2:]
        outputs = self.network(images)
        boxes, scores = self.layout.decode(outputs[-1], (width, height))
        scale = get_constant((width, height, width, height, 1, 1), images.device)
        candidates = [boxes / scale[:4], scores.logit(eps=LOGIT_EPSILON)]
        if not postprocess:
            return candidates
        if not are_probabilities(scores).all():
            raise UserError(
                f"The detector's scores range from {scores.min():.3g} to {scores.max():.3g}, "
                "so its output layout is unknown.\nExport it with a sigmoid on its scores."
            )
        samples = zip(outputs[0], boxes, scores, strict=True)
        return candidates + [self._select_detections(*sample) / scale for sample in samples]

    def _select_detections(self, output: Tensor, boxes: Tensor, scores: Tensor) -> Tensor:
        """Apply the threshold and NMS, and return `(K, 6)` rows of box, confidence and class."""
        settings = self.settings
        if settings.nms_iou is None:
            return output[output[:, 4] > settings.threshold, :6][: settings.max_detections]
        confidences, labels = scores.max(1)
        rows = torch.cat([boxes, confidences[:, None], labels[:, None]], 1)
        rows = rows[confidences > settings.threshold]
        groups = torch.zeros_like(rows[:, 5]) if settings.class_agnostic_nms else rows[:, 5]
        indices = batched_nms(rows[:, :4], rows[:, 4], groups.long(), settings.nms_iou)
        return rows[indices[: settings.max_detections]]


def are_probabilities(values: Tensor) -> Tensor:
    """Return, for each column of `(N, columns)` values, whether all of them are in [0, 1]."""
    return ((values >= MIN_SCORE) & (values <= MAX_SCORE)).all(0)
