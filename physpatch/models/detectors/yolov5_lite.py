"""YOLOv5-Lite and undecoded YOLOv5: three anchors per cell, with a sigmoid on every column."""

from functools import partial

import torch
from torch import Tensor
from torchvision.ops import box_convert

from physpatch.device import get_constant
from physpatch.models.detectors.anchors import (
    AnchorTable,
    are_cell_offsets,
    build_grid,
    get_device_grid,
    infer_anchor_table,
)
from physpatch.models.detectors.exports import ExportLayout, OutputSample, are_probabilities
from physpatch.models.detectors.yolo import YOLOV5_DEFAULTS
from physpatch.models.preprocessing import Size

# An export does not record its anchors, so these are YOLOv5's default widths and heights by stride.
ANCHOR_SIZES_PX = {
    8: ((10, 13), (16, 30), (33, 23)),
    16: ((30, 61), (62, 45), (59, 119)),
    32: ((116, 90), (156, 198), (373, 326)),
}
STRIDES = tuple(ANCHOR_SIZES_PX)
ANCHORS_PER_CELL = 3


def match_layout(sample: OutputSample) -> ExportLayout | None:
    """Match an output that has one row per YOLOv5 anchor, with cell-relative boxes in [0, 1]."""
    output = sample.output
    grid = build_grid(sample.input_size, STRIDES, ANCHORS_PER_CELL)
    if len(output) != len(grid) or not are_probabilities(output[:, :4]).all():
        return None
    if not are_cell_offsets(output[:, :2], grid):
        return None
    table = infer_anchor_table(output, sample)
    return ExportLayout(partial(_decode_offsets, table), YOLOV5_DEFAULTS)


def _decode_offsets(table: AnchorTable, output: Tensor, input_size: Size) -> tuple[Tensor, Tensor]:
    encoded_boxes, scores = table.split_columns(output)
    grid = get_device_grid(input_size, STRIDES, ANCHORS_PER_CELL, output.device)
    width, height = input_size
    anchor_sizes = []
    for stride, level_sizes in ANCHOR_SIZES_PX.items():
        cell_count = (width // stride) * (height // stride)
        sizes = get_constant(level_sizes, output.device)
        anchor_sizes.append(sizes[:, None].expand(-1, cell_count, -1).flatten(0, 1))
    centers = (2 * encoded_boxes[..., :2] - 0.5 + grid[:, :2]) * grid[:, 2:]
    sizes = (2 * encoded_boxes[..., 2:]).square() * torch.cat(anchor_sizes)
    return box_convert(torch.cat([centers, sizes], -1), "cxcywh", "xyxy"), scores
