"""A detector's output for one image, conversions to it, and a plausibility check of its boxes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from physpatch.errors import UserError, format_option

# Grid offsets and normalised coordinates that are misread as pixels lie within this distance of
# the origin.
ORIGIN_RADIUS_PX = 8
# This limits the ratio of a box's side to the input's side.
MAX_RELATIVE_SIZE = 4
MAX_IMPLAUSIBLE_FRACTION = 0.5
# Images with fewer candidates than others in their batch get empty boxes with this logit.
PADDING_LOGIT = -1e4


@dataclass(frozen=True)
class Detections:
    """The output of a detector for one image. Boxes are xyxy, as fractions of the image.

    Attributes:
        boxes: `(candidates, 4)` boxes before thresholding and NMS.
        logits: `(candidates, classes)` log-odds of each confidence.
        threshold: The log-odds above which a box is reported.
        detections: `(K, 6)` rows of box, confidence and class index, after the model's own
            postprocessing. Only `Detector.predict` returns them; from `forward` this is None.
        has_all_scores: False if `logits` is constant for a class that has no reported box.
    """

    boxes: Tensor
    logits: Tensor
    threshold: float
    detections: Tensor | None
    has_all_scores: bool = True


class DetectionBatch(list[Detections]):
    """The `Detections` of one network call, with the batched tensors of which they are views."""

    def __init__(self, predictions: Iterable[Detections], boxes: Tensor, logits: Tensor) -> None:
        super().__init__(predictions)
        self.boxes = boxes
        self.logits = logits


def stack_candidates(predictions: Sequence[Detections]) -> tuple[Tensor, Tensor]:
    """Return the `(B, N, 4)` boxes and the `(B, N, classes)` logits of `predictions`."""
    if isinstance(predictions, DetectionBatch):
        return predictions.boxes, predictions.logits
    boxes = stack_rows([prediction.boxes for prediction in predictions])
    return boxes, stack_rows([prediction.logits for prediction in predictions], PADDING_LOGIT)


def stack_rows(tables: Sequence[Tensor], padding_value: float = 0) -> Tensor:
    """Stack `(rows, columns)` tables, padding each to the largest row count."""
    if len({len(table) for table in tables}) == 1:
        return torch.stack(list(tables))
    return pad_sequence(list(tables), batch_first=True, padding_value=padding_value)


def compute_one_vs_rest_logits(logits: Tensor) -> Tensor:
    """Return `log(p / (1 - p))` for the softmax `p` of `(..., classes)` logits.

    The result stays finite even if the top class's probability rounds to 1.
    """
    log_probabilities = logits.float().log_softmax(-1)
    top_indices = log_probabilities.argmax(-1, keepdim=True)
    # `log1p(-p)` is infinite at p = 1, so the top class gets a placeholder here. Its complement is
    # the log-sum-exp of the other classes.
    log_complements = (-log_probabilities.scatter(-1, top_indices, -1.0).exp()).log1p()
    other_classes = log_probabilities.scatter(-1, top_indices, -torch.inf)
    top_log_complement = other_classes.logsumexp(-1, keepdim=True)
    return log_probabilities - log_complements.scatter(-1, top_indices, top_log_complement)


def stack_detections(prediction: dict[str, Tensor], scale: Tensor | float = 1) -> Tensor:
    """Convert a torchvision or transformers prediction to `(K, 6)` detached rows.

    Args:
        prediction: Has the keys `boxes`, `scores` and `labels`.
        scale: The divisor that converts the boxes to fractions of the image.
    """
    columns = (
        prediction["boxes"] / scale,
        prediction["scores"][:, None],
        prediction["labels"][:, None],
    )
    return torch.cat([column.float() for column in columns], 1).detach()


def require_plausible_boxes(model_name: str, boxes: Tensor, input_sizes: Tensor) -> None:
    """Raise a `UserError` if most boxes are implausible, which indicates a misread encoding.

    Args:
        model_name: The name to show in the error.
        boxes: `(N, 4)` xyxy, as fractions of the network's input.
        input_sizes: `(N, 2)` width and height of each box's input, in pixels.
    """
    top_left, bottom_right = boxes[:, :2], boxes[:, 2:]
    sizes = bottom_right - top_left
    is_at_origin = ((bottom_right * input_sizes).abs() < ORIGIN_RADIUS_PX).all(1)
    # A size of 0 is valid, because a runtime that clips its boxes may leave empty ones.
    is_inverted = ~(sizes >= 0).all(1)
    is_outside = ((top_left > 1) | (bottom_right < 0)).any(1)
    is_oversized = (sizes > MAX_RELATIVE_SIZE).any(1)
    fault_masks = {
        f"within {ORIGIN_RADIUS_PX} px of the top left corner": is_at_origin,
        "inverted": is_inverted,
        "outside the image": is_outside,
        f"over {MAX_RELATIVE_SIZE} times as large as the image": is_oversized,
    }
    implausible_count = int(torch.stack(list(fault_masks.values())).any(0).sum())
    if implausible_count > MAX_IMPLAUSIBLE_FRACTION * len(boxes):
        main_fault = max(fault_masks, key=lambda fault: int(fault_masks[fault].sum()))
        raise UserError(
            f"{model_name} has an unknown box encoding: {implausible_count} of {len(boxes)} boxes "
            f"on these photos are implausible ({main_fault}).\n"
            "Export it with its boxes decoded to input pixels, or check "
            f"{format_option('normalize')}."
        )
