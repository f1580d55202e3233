"""The dataset reader on YOLO and COCO layouts."""

import json

import pytest
from PIL import Image

from physpatch import UserError
from physpatch.io.datasets import find_images

YOLO_ROWS = "0 0.2 0.2 0.2 0.2\n1 0.5 0.5 0.6 0.4\n"
COCO_DOCUMENT = {
    "images": [{"id": 7, "file_name": "a.png", "width": 100, "height": 50}],
    "categories": [{"id": 3, "name": "cat"}, {"id": 9, "name": "dog"}],
    "annotations": [
        {"image_id": 7, "category_id": 3, "bbox": [10, 5, 20, 10]},
        {"image_id": 7, "category_id": 9, "bbox": [20, 15, 60, 20]},
    ],
}


def write_files(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("RGB", (100, 50)).save(root / name)
        else:
            (root / name).write_text(text)


@pytest.mark.parametrize(
    ("argument", "contents"),
    [
        ("", {"images/a.png": None, "labels/a.txt": YOLO_ROWS, "data.yaml": "names: [cat, dog]"}),
        (
            "images/val",
            {
                "images/val/a.png": None,
                "labels/val/a.txt": YOLO_ROWS,
                "data.yaml": "names: {0: cat, 1: dog}",
            },
        ),
        (
            "",
            {
                "images/train/a.png": None,
                "labels/train/a.txt": YOLO_ROWS,
                "classes.txt": "cat\ndog",
            },
        ),
        ("", {"a.png": None, "a.txt": YOLO_ROWS, "classes.txt": "cat\ndog"}),
        ("", {"a.png": None, "_annotations.coco.json": json.dumps(COCO_DOCUMENT)}),
        ("", {"images/a.png": None, "annotations.json": json.dumps(COCO_DOCUMENT)}),
    ],
)
def test_largest_box_gives_label(tmp_path, argument, contents):
    write_files(tmp_path, contents)
    (item,) = find_images(tmp_path / argument)
    assert item.label == "dog"
    assert [(annotation.category, annotation.box) for annotation in item.annotations] == [
        ("dog", (0.2, 0.3, 0.8, 0.7)),
        ("cat", (0.1, 0.1, 0.3, 0.3)),
    ]


@pytest.mark.parametrize(
    "coco_files",
    [
        {"annotations.json": ""},
        {"annotations.json": json.dumps(COCO_DOCUMENT | {"annotations": []})},
        dict.fromkeys(["instances_a.json", "instances_b.json"], json.dumps(COCO_DOCUMENT)),
    ],
)
def test_empty_or_ambiguous_coco_files_are_rejected_unless_boxes_is_set(tmp_path, coco_files):
    write_files(tmp_path, {"images/a.png": None, "boxes/a.txt": YOLO_ROWS, **coco_files})
    with pytest.raises(UserError, match=f"exactly one COCO file.*{min(coco_files)}"):
        find_images(tmp_path)
    (item,) = find_images(tmp_path, tmp_path / "boxes")
    assert (item.name, item.label) == ("a.png", "1")


def test_class_directory_has_priority_over_box_category(tmp_path):
    write_files(tmp_path, {"images/fox/a.png": None, "labels/fox/a.txt": YOLO_ROWS})
    (item,) = find_images(tmp_path / "images")
    assert (item.label, len(item.annotations)) == ("fox", 2)


def test_image_without_box_is_skipped_with_warning(tmp_path, caplog):
    write_files(tmp_path, {"photos/a.png": None, "photos/b.png": None, "boxes/a.txt": YOLO_ROWS})
    (item,) = find_images(tmp_path / "photos", tmp_path / "boxes")
    assert (item.name, item.label) == ("a.png", "1")
    assert "Skipped 1 images" in caplog.text


def test_annotations_for_other_images_are_rejected(tmp_path):
    write_files(tmp_path, {"photos/a.png": None, "boxes/z.txt": YOLO_ROWS})
    with pytest.raises(UserError, match="no box for any of the 1 images"):
        find_images(tmp_path / "photos", tmp_path / "boxes")
