"""YOLOv5 to YOLO11: each anchor has a box in input pixels, followed by sigmoid scores.

YOLOv8 and later output `(4 + classes, anchors)`, and YOLOv5 outputs `(anchors, 5 + classes)`.
"""

from physpatch.models.detectors.anchors import infer_anchor_table
from physpatch.models.detectors.exports import ExportLayout, OutputSample, RuntimeSettings

ULTRALYTICS_DEFAULTS = RuntimeSettings(threshold=0.25, nms_iou=0.5)
YOLOV5_DEFAULTS = RuntimeSettings(threshold=0.25, nms_iou=0.45)


def match_layout(sample: OutputSample) -> ExportLayout:
    """Accept any dense output. `Detector.validate_outputs` checks its boxes on real photos."""
    table = infer_anchor_table(sample.output, sample)
    defaults = YOLOV5_DEFAULTS if table.has_objectness else ULTRALYTICS_DEFAULTS
    return ExportLayout(table.decode_pixel_boxes, defaults)
