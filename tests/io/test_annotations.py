"""Reading object boxes from YOLO and COCO files."""

import json

import pytest

from physpatch import UserError
from physpatch.io.annotations import AnnotationIndex
from physpatch.schemas.records import Annotation

EXPECTED_BOX = 0.6, 0.2, 0.9, 0.6
YOLO_ROW = "0 0.75 0.4 0.3 0.4\n"


def write_coco_file(file, image_names):
    """Write one box per image: `EXPECTED_BOX`, shifted left by 0.1 for each later image."""
    document = {
        "images": [
            {"id": index, "file_name": name, "width": 200, "height": 100}
            for index, name in enumerate(image_names)
        ],
        "categories": [{"id": 7, "name": "red"}],
        "annotations": [
            {"image_id": index, "category_id": 7, "bbox": [120 - 20 * index, 20, 60, 40]}
            for index in range(len(image_names))
        ],
    }
    file.write_text(json.dumps(document))
    return file


def test_yolo_and_coco_give_same_box(tmp_path):
    (tmp_path / "a.txt").write_text(YOLO_ROW)
    coco_file = write_coco_file(tmp_path / "boxes.json", ["images\\a.jpg"])
    photo = tmp_path / "a.jpg"
    assert AnnotationIndex(tmp_path).find_annotations(photo) == (Annotation(0, EXPECTED_BOX),)
    assert AnnotationIndex(coco_file).find_annotations(photo) == (Annotation("red", EXPECTED_BOX),)


def test_duplicate_filenames_are_resolved_by_directory(tmp_path):
    index = AnnotationIndex(write_coco_file(tmp_path / "boxes.json", ["mug/1.jpg", "can/1.jpg"]))
    assert index.find_annotations(tmp_path / "can/1.jpg")[0].box[0] == 0.5
    with pytest.raises(UserError, match=r"2 entries for 1\.jpg"):
        index.find_annotations(tmp_path / "vase/1.jpg")


def test_annotation_from_another_object_directory_is_not_used(tmp_path):
    for directory in "objects/mug", "objects/can", "labels/mug":
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "objects/mug/1.jpg").touch()
    (tmp_path / "labels/mug/1.txt").write_text(YOLO_ROW)
    with pytest.raises(UserError, match="no box for 1"):
        AnnotationIndex(tmp_path / "labels").find_annotations(tmp_path / "objects/can/1.jpg")


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no box for a.jpg"), ("0 75 40 30 40", "outside the range"), ("0 0.5 0.5", "3 fields")],
)
def test_invalid_yolo_file_is_rejected(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        AnnotationIndex(tmp_path).find_annotations(tmp_path / "a.jpg")
