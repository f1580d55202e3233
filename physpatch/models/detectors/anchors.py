"""Dense detector outputs: the columns of each anchor's row, and the feature-map grid."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torchvision.ops import box_convert

from physpatch.errors import UserError
from physpatch.models.detectors.exports import OutputSample, are_probabilities
from physpatch.models.preprocessing import Size

Strides = tuple[int, ...]

COCO_CLASS_COUNT = 80
# This is below 1, because an anchor with no object may have an inverted xyxy box.
MIN_ORDERED_FRACTION = 0.9
# A centre that is decoded to pixels is typically half of the input size, far above this offset.
MAX_MEDIAN_OFFSET_CELLS = 2
# Centres that are normalised to [0, 1] have a correlation above 0.95 with their cells' positions.
MAX_POSITION_CORRELATION = 0.8


@dataclass(frozen=True)
class AnchorTable:
    """The columns of a dense output: a box, optionally an objectness, and the class scores.

    Any further columns, such as mask coefficients and keypoints, are ignored.

    Attributes:
        anchors_last: True for `(columns, anchors)`, and False for `(anchors, columns)`.
        has_xyxy_boxes: True for corners, and False for centre and size (cxcywh).
    """

    anchors_last: bool
    has_objectness: bool
    class_count: int
    has_xyxy_boxes: bool

    def split_columns(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `(B, anchors, 4)` box columns and the `(B, anchors, classes)` confidences."""
        table = output.mT if self.anchors_last else output
        if self.has_objectness:
            return table[..., :4], table[..., 4:5] * table[..., 5 : 5 + self.class_count]
        return table[..., :4], table[..., 4 : 4 + self.class_count]

    def decode_pixel_boxes(self, output: Tensor, input_size: Size) -> tuple[Tensor, Tensor]:
        """Implement `Decoder` for boxes that are already in input pixels."""
        boxes, scores = self.split_columns(output)
        if not self.has_xyxy_boxes:
            boxes = box_convert(boxes, "cxcywh", "xyxy")
        return boxes, scores


def infer_anchor_table(output: Tensor, sample: OutputSample) -> AnchorTable:
    """Infer the columns of `output`, which is `sample.output` or `sample.candidates`."""
    anchors_last = output.shape[1] > output.shape[0]
    table = output.T if anchors_last else output
    # Mask coefficients are signed and keypoints are in pixels, so the scores end at the first
    # column that is not in [0, 1].
    score_count = int(are_probabilities(table[:, 4:]).cumprod(0).sum())
    if not score_count:
        raise UserError(
            f"{sample.model_name} has no scores in [0, 1] after its boxes, so its output layout "
            "is unknown.\nExport it with its boxes decoded and a sigmoid on its scores."
        )
    if sample.max_score_count:
        score_count = min(score_count, sample.max_score_count)
    if anchors_last:
        has_objectness = False
    elif sample.class_count in (score_count, score_count - 1):
        has_objectness = sample.class_count == score_count - 1
    else:
        has_objectness = score_count not in (1, COCO_CLASS_COUNT)
    return AnchorTable(
        anchors_last=anchors_last,
        has_objectness=has_objectness,
        class_count=score_count - 1 if has_objectness else score_count,
        has_xyxy_boxes=_are_xyxy_boxes(table[:, :4], sample.input_size),
    )


def build_grid(input_size: Size, strides: Strides, anchors_per_cell: int = 1) -> Tensor:
    """Return `(N, 3)` column, row and stride, ordered by stride, anchor, row and column."""
    width, height = input_size
    levels = []
    for stride in strides:
        rows = torch.arange(height // stride)
        columns = torch.arange(width // stride)
        cells = torch.cartesian_prod(rows, columns).flip(1)
        level = torch.cat([cells, torch.full_like(cells[:, :1], stride)], 1)
        levels.append(level.repeat(anchors_per_cell, 1))
    return torch.cat(levels).float()


@cache
def get_device_grid(
    input_size: Size, strides: Strides, anchors_per_cell: int, device: torch.device
) -> Tensor:
    """Return the result of `build_grid` as a shared tensor, which is uploaded once."""
    with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
        return build_grid(input_size, strides, anchors_per_cell).to(device)


def find_strides(anchor_count: int, input_size: Size, options: Iterable[Strides]) -> Strides | None:
    """Return the first of `options` whose grid has `anchor_count` cells."""
    for strides in options:
        if len(build_grid(input_size, strides)) == anchor_count:
            return strides
    return None


def are_cell_offsets(centers: Tensor, grid: Tensor) -> bool:
    """Return whether `(N, 2)` centres are relative to their cells instead of the image."""
    values = centers.flatten()
    positions = (grid[:, :2] * grid[:, 2:]).flatten()
    correlation = torch.cosine_similarity(values - values.mean(), positions - positions.mean(), 0)
    is_small = values.abs().median() < MAX_MEDIAN_OFFSET_CELLS
    return bool(is_small and correlation < MAX_POSITION_CORRELATION)


def _are_xyxy_boxes(boxes: Tensor, input_size: Size) -> bool:
    """Return whether `(N, 4)` boxes are corners instead of centres and sizes.

    For cxcywh boxes whose centres span the image, the last two columns cannot exceed the first two
    in nearly every row.
    """
    spans_image = boxes[:, 0].max() - boxes[:, 0].min() > input_size[0] / 2
    ordered_fraction = (boxes[:, 2:] > boxes[:, :2]).all(1).float().mean()
    return bool(spans_image and ordered_fraction > MIN_ORDERED_FRACTION)
