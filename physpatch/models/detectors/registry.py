"""The supported output layouts of exported detectors, in order of precedence."""

from collections.abc import Callable

from physpatch.models.detectors import end_to_end, yolo, yolov5_lite, yolox
from physpatch.models.detectors.exports import ExportLayout, OutputSample

LAYOUT_MATCHERS: list[Callable[[OutputSample], ExportLayout | None]] = [
    end_to_end.match_layout,
    yolov5_lite.match_layout,
    yolox.match_layout,
]


def identify_layout(sample: OutputSample) -> ExportLayout:
    """Return the first layout that matches `sample`, or else YOLO's decoded layout."""
    for match_layout in LAYOUT_MATCHERS:
        if layout := match_layout(sample):
            return layout
    return yolo.match_layout(sample)
