"""YOLOv10, YOLO26 and exports with NMS: sorted rows of xyxy box, confidence and class index."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from physpatch.errors import UserError, format_option
from physpatch.models.detectors.anchors import infer_anchor_table
from physpatch.models.detectors.exports import ExportLayout, OutputSample, are_probabilities
from physpatch.models.detectors.yolo import ULTRALYTICS_DEFAULTS
from physpatch.models.preprocessing import Size

END_TO_END_DEFAULTS = replace(ULTRALYTICS_DEFAULTS, nms_iou=None)
DETECTION_COLUMN_COUNT = 6


def match_layout(sample: OutputSample) -> ExportLayout | None:
    """Match an output that holds final detections.

    If possible, the scores are read before the graph's TopK or NMS, because a class that has no
    row in the output has no gradient.
    """
    if not _are_final_detections(sample.output, has_selection=sample.candidates is not None):
        return None
    if sample.candidates is not None:
        table = infer_anchor_table(sample.candidates, sample)
        return ExportLayout(table.decode_pixel_boxes, END_TO_END_DEFAULTS, decodes_candidates=True)
    if sample.class_count is None:
        raise UserError(
            f"{sample.model_name} outputs class indices, and its metadata has no class names.\n"
            f"Pass the names with {format_option('classes')}."
        )
    decode = partial(_decode_rows, sample.class_count)
    return ExportLayout(decode, END_TO_END_DEFAULTS, has_all_scores=sample.class_count == 1)


def _are_final_detections(output: Tensor, *, has_selection: bool) -> bool:
    """Return whether `output` has sorted confidences and integer classes, unlike a dense table.

    Args:
        output: The export's 2-D output.
        has_selection: True if the graph has a dense table followed by TopK or NMS.
    """
    row_count, column_count = output.shape
    if column_count < DETECTION_COLUMN_COUNT:
        return False
    is_anchors_last = column_count > max(row_count, DETECTION_COLUMN_COUNT)
    if is_anchors_last and not has_selection:
        return False
    confidences, labels = output[:, 4], output[:, 5]
    is_sorted = are_probabilities(confidences) and (confidences.diff() <= 0).all()
    has_class_indices = ((labels >= 0) & (labels == labels.round())).all()
    # A quantised dense table has constant scores on an empty image, but its boxes are never zero.
    is_conclusive = has_selection or confidences[0] > confidences[-1] or not output.any()
    return bool(is_sorted and has_class_indices and is_conclusive)


def _decode_rows(class_count: int, output: Tensor, input_size: Size) -> tuple[Tensor, Tensor]:
    labels = output[..., 5].long()
    if labels.max() >= class_count:
        raise UserError(
            f"The detector outputs class index {int(labels.max())}, but has {class_count} class "
            f"names.\nSet {format_option('classes')} to one name per class, in output order."
        )
    return output[..., :4], output[..., 4:5] * F.one_hot(labels, class_count).to(torch.float32)
