"""The objective for object detectors, which output one `Detections` per image."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from physpatch.errors import UserError, format_option
from physpatch.models.detectors.detections import Detections, stack_candidates, stack_rows
from physpatch.objectives.base import expand_classes

# A detection of the target class needs this IoU with the object. A box around only the patch has
# a lower IoU.
MIN_TARGET_IOU = 0.4
IOU_PENALTY = 20  # In logits per unit of IoU below `MIN_TARGET_IOU`.
# The soft margin uses only the top candidates, because thousands of low scores would dominate it.
SOFT_MARGIN_TOP_K = 20
MASKED_LOGIT = -20.0  # This replaces the logit of a candidate that does not overlap the object.
MIN_MARGIN_MAGNITUDE = 1e-3
MIN_UNION_AREA = 1e-12
PADDING_CLASS = -1


@dataclass(frozen=True)
class Disappearance:
    """Succeeds if no detection of `label` overlaps the object, and one of `target` matches it.

    Attributes:
        target: None if the object only has to be undetected.
        object_boxes: The `(B, 4)` object boxes. Where one is unknown, any detection overlaps.
    """

    label: int | Tensor
    target: int | Tensor | None = None
    object_boxes: Tensor | None = None

    def with_object_boxes(self, boxes: Tensor) -> Self:
        return replace(self, object_boxes=boxes)

    def with_labels(self, labels: Tensor) -> Self:
        return replace(self, label=labels)

    def compute_margin(self, output: list[Detections], *, soft: bool = False) -> Tensor:
        margins = self._compute_candidate_margins(output, soft)
        detections = [image.detections for image in output if image.detections is not None]
        if not detections:
            return margins
        # The candidates determine the margin's magnitude, and the final detections its sign.
        return torch.where(
            self._find_successes(stack_rows(detections, PADDING_CLASS)),
            margins.clamp_min(MIN_MARGIN_MAGNITUDE),
            margins.clamp_max(-MIN_MARGIN_MAGNITUDE),
        )

    def compute_paper_loss(self, output: list[Detections]) -> Tensor:
        return -self.compute_margin(output, soft=True)

    def _compute_candidate_margins(self, output: list[Detections], soft: bool) -> Tensor:
        """Return the smaller of the label's and the target's `(B,)` margins, before NMS."""
        boxes, logits = stack_candidates(output)
        ious = self._compute_ious(boxes)

        def select_logits(classes: int | Tensor) -> Tensor:
            index = expand_classes(classes, (len(logits),), logits.device)[:, None, None]
            return logits.gather(2, index.expand(*ious.shape, 1))[..., 0] - output[0].threshold

        label_logits = select_logits(self.label).where(ious > 0, MASKED_LOGIT)
        label_margins = -_compute_maximum(label_logits, soft)
        if self.target is None:
            return label_margins
        if logits.requires_grad and not output[0].has_all_scores:
            option = format_option("target")
            raise UserError(
                f"This export has scores only for the classes that it reports, so {option} has "
                f"no gradient.\nOmit {option}, or export the model with its dense output."
            )
        iou_deficit = (MIN_TARGET_IOU - ious).clamp_min(0)
        target_logits = select_logits(self.target) - IOU_PENALTY * iou_deficit
        margins = torch.stack([label_margins, _compute_maximum(target_logits, soft)], 1)
        return -_compute_maximum(-margins, soft)

    def _find_successes(self, detections: Tensor) -> Tensor:
        """Evaluate the objective on `(B, K, 6)` final detections: box, confidence and class."""
        ious = self._compute_ious(detections[..., :4])

        def match_class(classes: int | Tensor) -> Tensor:
            index = expand_classes(classes, (len(detections),), detections.device)
            return detections[..., 5] == index[:, None]

        is_hidden = ~(match_class(self.label) & (ious > 0)).any(1)
        if self.target is None:
            return is_hidden
        return is_hidden & (match_class(self.target) & (ious >= MIN_TARGET_IOU)).any(1)

    def _compute_ious(self, boxes: Tensor) -> Tensor:
        """Return the IoU of `(B, N, 4)` boxes with their object's box, or 1 if that is unknown."""
        if self.object_boxes is None:
            return boxes.new_ones(boxes.shape[:2])
        object_boxes = self.object_boxes.to(boxes)[:, None]
        is_unknown = object_boxes.isnan().any(2)
        object_boxes = object_boxes.nan_to_num().clamp(0, 1)
        top_left = torch.maximum(boxes[..., :2], object_boxes[..., :2])
        bottom_right = torch.minimum(boxes[..., 2:], object_boxes[..., 2:])
        intersections = _multiply_sides((bottom_right - top_left).clamp_min(0))
        areas, object_areas = (
            _multiply_sides(corners[..., 2:] - corners[..., :2])
            for corners in (boxes, object_boxes)
        )
        unions = (areas + object_areas - intersections).clamp_min(MIN_UNION_AREA)
        return (intersections / unions).masked_fill(is_unknown, 1)


def _multiply_sides(sizes: Tensor) -> Tensor:
    """Return the areas of `(..., 2)` sizes. The backward pass of `prod` would read the device."""
    return sizes[..., 0] * sizes[..., 1]


def _compute_maximum(values: Tensor, soft: bool) -> Tensor:
    """Return each row's maximum, or if `soft`, the log-sum-exp of its largest values."""
    if soft:
        return values.topk(min(SOFT_MARGIN_TOP_K, values.shape[1])).values.logsumexp(1)
    return values.amax(1)
