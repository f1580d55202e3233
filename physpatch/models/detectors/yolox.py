"""YOLOX: one anchor per cell, with a centre offset and a logarithmic size in units of cells."""

from functools import partial

import torch
from torch import Tensor
from torchvision.ops import box_convert

from physpatch.models.detectors.anchors import (
    AnchorTable,
    Strides,
    are_cell_offsets,
    build_grid,
    find_strides,
    get_device_grid,
    infer_anchor_table,
)
from physpatch.models.detectors.exports import ExportLayout, OutputSample, RuntimeSettings
from physpatch.models.detectors.yolo import YOLOV5_DEFAULTS
from physpatch.models.preprocessing import Size
from physpatch.units import NORMALIZATION_PRESETS

# These are the settings of YOLOX's ONNX Runtime demo.
YOLOX_DEFAULTS = RuntimeSettings(
    threshold=0.3,
    nms_iou=0.45,
    class_agnostic_nms=True,
    statistics=NORMALIZATION_PRESETS["0-255"],
    bgr=True,
    centers_image=False,
    size_rounding=int,
)
YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
# Networks with these strides share the box encoding, but not necessarily YOLOX's preprocessing.
OTHER_STRIDES = ((4, 8, 16, 32), (16, 32), (4,), (8,), (16,), (32,))


def match_layout(sample: OutputSample) -> ExportLayout | None:
    """Match an output that has one row per grid cell and an objectness column."""
    output = sample.output
    strides = find_strides(len(output), sample.input_size, (*YOLOX_STRIDES, *OTHER_STRIDES))
    if strides is None:
        return None
    table = infer_anchor_table(output, sample)
    if not table.has_objectness:
        return None
    is_yolox = strides in YOLOX_STRIDES
    if are_cell_offsets(output[:, :2], build_grid(sample.input_size, strides)):
        defaults = YOLOX_DEFAULTS if is_yolox else YOLOV5_DEFAULTS
        return ExportLayout(partial(_decode_offsets, table, strides), defaults)
    # An export with `--decode_in_inference` has boxes in pixels. YOLOv6 has the same shape, but
    # its objectness is always 1.
    if is_yolox and (output[:, 4] < 1).any():
        return ExportLayout(table.decode_pixel_boxes, YOLOX_DEFAULTS)
    return None


def _decode_offsets(
    table: AnchorTable, strides: Strides, output: Tensor, input_size: Size
) -> tuple[Tensor, Tensor]:
    encoded_boxes, scores = table.split_columns(output)
    grid = get_device_grid(input_size, strides, 1, output.device)
    centers = encoded_boxes[..., :2] + grid[:, :2]
    sizes = encoded_boxes[..., 2:].exp()
    boxes_px = torch.cat([centers, sizes], -1) * grid[:, 2:]
    return box_convert(boxes_px, "cxcywh", "xyxy"), scores
