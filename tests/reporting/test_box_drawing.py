import sys

import numpy as np
import pytest
from PIL import Image, ImageColor

from physpatch.reporting.images import (
    OBJECT_BOX_COLOR,
    OTHER_BOX_COLOR,
    draw_detections,
    draw_object_box,
)
from physpatch.schemas.records import Detection

WHITE_IMAGE = Image.new("RGB", (480, 360), "white")


def make_detection(index, box):
    return Detection(index=index, name="backpack", confidence=0.9, box=box)


def find_color_bounds(image, color):
    """Return the left, top, right and bottom pixel coordinates of `color` in `image`."""
    rows, columns = np.nonzero((np.asarray(image) == ImageColor.getrgb(color)).all(2))
    return columns.min(), rows.min(), columns.max(), rows.max()


def test_object_box_is_scaled_to_thumbnail():
    thumbnail = draw_object_box(WHITE_IMAGE, (0.25, 0.5, 1, 1))
    assert thumbnail.size == (240, 180)
    assert find_color_bounds(thumbnail, OBJECT_BOX_COLOR) == pytest.approx(
        (60, 90, 239, 179), abs=1
    )


def test_label_class_has_distinct_box_color():
    detections = [make_detection(1, (0.5, 0.5, 1, 1)), make_detection(0, (0, 0, 0.4, 0.4))]
    image = draw_detections(WHITE_IMAGE, detections, label=0)
    assert find_color_bounds(image, OBJECT_BOX_COLOR) == pytest.approx((0, 0, 192, 144), abs=1)
    assert find_color_bounds(image, OTHER_BOX_COLOR) == pytest.approx((240, 180, 479, 359), abs=1)


@pytest.mark.parametrize(
    "box", [(0.1, 0.1, 0.9, 0.9), (-0.5, -0.5, 0.9, 0.9), (0.3, 0.3, 0.2, 0.2)]
)
def test_label_text_is_legible_for_normal_clipped_and_inverted_boxes(box):
    image = draw_detections(WHITE_IMAGE, [make_detection(0, box)], label=0)
    _, top, _, bottom = find_color_bounds(image, "black")
    assert bottom - top >= 20


def test_torchvision_is_not_imported_without_boxes(monkeypatch):
    # A None entry in `sys.modules` makes importing that module fail.
    monkeypatch.setitem(sys.modules, "torchvision.utils", None)
    assert draw_detections(WHITE_IMAGE, [], label=0).getcolors() == WHITE_IMAGE.getcolors()
    assert len(draw_object_box(WHITE_IMAGE, None).getcolors()) == 1
