"""A colour detector with known outputs, through the public commands."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.ops import batched_nms, box_convert

import physpatch
from physpatch import UserError
from physpatch.imaging.conversion import to_tensor
from tests.support.color_detector import (
    APPLE_COLOR,
    BACKGROUND_COLOR,
    INPUT_SIZE,
    create_apple_photo,
    export_detector,
)
from tests.support.detectors import detect_objects
from tests.support.images import make_noisy_image


@pytest.fixture(scope="module")
def detector_file(tmp_path_factory):
    return export_detector(tmp_path_factory.mktemp("detector"))


@pytest.mark.parametrize("has_objectness", [False, True])
def test_yolo_detections_match_letterbox_and_onnx_runtime(tmp_path, has_objectness):
    file = export_detector(tmp_path, has_objectness)
    photo = create_apple_photo()
    canvas = Image.new("RGB", (INPUT_SIZE, INPUT_SIZE), BACKGROUND_COLOR)
    canvas.paste(photo.reduce(2), (0, 8))
    session = onnxruntime.InferenceSession(file)
    output = torch.tensor(session.run(None, {"images": to_tensor(canvas).numpy()})[0][0])
    table = output if has_objectness else output.T
    scores = table[:, -3:] * table[:, 4:5] if has_objectness else table[:, -3:]
    confidences, labels = scores.max(1)
    boxes = 2 * (box_convert(table[:, :4], "cxcywh", "xyxy") - torch.tensor([0, 8, 0, 8]))
    indices = batched_nms(boxes, confidences, labels, 0.45 if has_objectness else 0.5)
    indices = indices[confidences[indices] > 0.25]
    expected = torch.cat([boxes, confidences[:, None], labels[:, None]], 1)[indices]

    assert len(expected)
    actual = detect_objects(photo, model=file, threshold=0.25)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


@pytest.mark.usefixtures("short_schedule")
def test_patch_suppresses_its_object_and_ignores_a_second_instance(detector_file, tmp_path):
    two_apples = create_apple_photo((128, 128), (0, 0))
    two_apples.paste(make_noisy_image((132, 110, 110), (64, 64)), (64, 64))
    photos = [
        create_apple_photo(),
        create_apple_photo((96, 128), (16, 64), seed=1),
        two_apples,
        make_noisy_image(BACKGROUND_COLOR),
    ]
    options = {
        "art": make_noisy_image(APPLE_COLOR),
        "prior": "none",
        "scale": (0.38, 0.42),
        "model": detector_file,
        "threshold": 0.5,
        "max_seconds": 0.6,
    }
    run = physpatch.optimize(photos, label="apple", out=tmp_path / "run", **options)
    assert run.aim.summary == "'apple' not detected"
    assert run.success_rate > 0.8
    assert run.controls.bare.success_rate < 0.5
    object_boxes = [np.round(background.box, 2).tolist() for background in run.backgrounds[::2]]
    assert object_boxes == [[0, 0.17, 0.5, 0.83], [0, 0, 0.5, 0.5]]
    assert any("1 of 4 unpatched photos" in note and "not counted" in note for note in run.notes)
    assert "Unpatched view 1" in run.report.read_text()
    assert physpatch.score(run).success_rate == pytest.approx(run.success_rate, abs=0.05)

    capture = physpatch.capture(photos, label="apple", model=detector_file, out=tmp_path / "scene")
    assert [bool(photo.problem) for photo in capture.photos] == [False, False, False, True]
    with pytest.raises(UserError, match="does not predict 'plum' for 4 of 4"):
        physpatch.optimize(photos, label="plum", out=tmp_path / "absent", **options)


def test_digital_attack_rejects_detector(detector_file, toy_inputs, run_cli, tmp_path):
    result = run_cli(
        "attack", "pgd", toy_inputs.photos, "--model", detector_file, "--out", tmp_path / "out"
    )
    assert result.exit_code == 1
    assert result.stderr.splitlines() == [
        "Error: detector.onnx is a detector, and digital attacks require a classifier.",
        "Use optimize, or set --model to a classifier.",
    ]


def test_options_that_conflict_with_the_task_are_rejected(detector_file):
    for options, message in [
        ({"model": detector_file, "resize": "crop"}, "resize='crop' is not supported for a det"),
        ({"model": detector_file, "threshold": 50}, "threshold=50 is out of range"),
        ({"model": [detector_file, nn.Flatten()]}, "cannot mix"),
        ({"model": nn.Flatten(), "threshold": 0.3}, "is a classifier"),
    ]:
        with pytest.raises(UserError, match=message):
            physpatch.load_model(**options)
