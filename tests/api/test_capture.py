import os
import sys
import time

import cv2
import pytest
from filelock import FileLock
from PIL import ExifTags, Image
from skimage import data

import physpatch
from physpatch import UserError
from physpatch.io import camera
from tests.support.images import make_noisy_image
from tests.support.photos import BLUE, GREEN, RED, write_video
from tests.support.toy import TOY_OPTIONS


@pytest.fixture
def stdin_pipe(monkeypatch):
    """The write end of a pipe that replaces stdin, with a mock camera whose frames are green."""

    def iter_green_frames(camera_index):
        for _ in range(500):
            time.sleep(0.01)
            yield make_noisy_image(GREEN)

    monkeypatch.setattr(camera, "iter_camera_frames", iter_green_frames)
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as stdin, os.fdopen(write_descriptor, "wb", 0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield pipe


def test_capture_preserves_filenames_and_strips_metadata(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Model] = "SecretPhone"
    make_noisy_image(RED).save(tmp_path / "a.jpg", exif=exif, comment="SecretLocation")
    make_noisy_image(RED).save(tmp_path / "a.webp")
    make_noisy_image(BLUE).save(tmp_path / "b.png")

    result = physpatch.capture(tmp_path, out=tmp_path / "out", **TOY_OPTIONS)

    assert result.label.name == "red"
    assert [(photo.file, photo.answer.name, bool(photo.problem)) for photo in result.photos] == [
        ("a.jpg", "red", False),
        ("a-2.jpg", "red", False),
        ("b.png", "blue", True),
    ]
    assert Image.open(tmp_path / "out/a.jpg").size == (48, 64)
    assert not any(b"Secret" in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_corrupt_photo_removes_partial_output(tmp_path):
    for index in range(12):
        make_noisy_image(RED).save(tmp_path / f"{index}.jpg")
    (tmp_path / "z.jpg").write_bytes(b"not a photo")
    with pytest.raises(UserError, match=r"z\.jpg"):
        physpatch.capture(tmp_path, out=tmp_path / "out", **TOY_OPTIONS)
    assert not list(tmp_path.glob("out/*"))


def test_video_yields_one_sharp_frame_per_scene(tmp_path):
    frames_per_scene = 30
    sharp_offsets = {3, 4, 5}
    frames = []
    for image in data.coffee(), data.astronaut(), data.chelsea():
        sharp = image[:240, :320]
        blurred = cv2.GaussianBlur(sharp, (0, 0), 4)
        frames += [
            sharp if index in sharp_offsets else blurred for index in range(frames_per_scene)
        ]
    video = write_video(tmp_path / "clip.avi", frames)

    result = physpatch.capture(video, out=tmp_path / "out", **TOY_OPTIONS)

    frame_indices = [int(photo.file[5:10]) for photo in result.photos]
    assert [index // frames_per_scene for index in frame_indices] == [0, 1, 2]
    assert {index % frames_per_scene for index in frame_indices} <= sharp_offsets


def test_object_outside_center_crop_is_reported(tmp_path):
    cup = Image.fromarray(data.coffee()).crop((100, 0, 500, 400))
    for name, left in ("centered", 300), ("edge", 0):
        photo = Image.new("RGB", (1000, 400), (150, 110, 70))
        photo.paste(cup, (left, 0))
        photo.save(tmp_path / f"{name}.png")
    centered_photo, edge_photo = physpatch.capture(tmp_path, out=tmp_path / "out").photos
    assert (centered_photo.answer.name, centered_photo.problem) == ("espresso", None)
    assert "cut off" in edge_photo.problem


def test_enter_captures_photo_and_q_quits(stdin_pipe, tmp_path):
    stdin_pipe.write(b"\n\nq\n")
    result = physpatch.capture(camera=0, out=tmp_path, **TOY_OPTIONS)
    assert [photo.answer.name for photo in result.photos] == ["green", "green"]


def test_interval_capture_works_with_closed_stdin(stdin_pipe, tmp_path):
    stdin_pipe.close()
    physpatch.capture(camera=0, every=0.05, count=3, out=tmp_path, **TOY_OPTIONS)
    assert len(list(tmp_path.glob("camera-*.jpg"))) == 3


def test_missing_camera_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="Camera 97"):
        physpatch.capture(camera=97, out=tmp_path, **TOY_OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Exactly one input"),
        ({"sources": "photos", "camera": 0}, "Exactly one input"),
        ({"sources": "photos", "every": 2}, "every=2 applies only to a live camera"),
        ({"camera": 0, "every": 0}, "every=0 is out of range"),
        ({"sources": "photos", "count": 0}, "count=0 is out of range"),
    ],
)
def test_invalid_arguments_raise_user_error(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        physpatch.capture(out=tmp_path, **options, **TOY_OPTIONS)


def test_locked_output_directory_is_rejected(toy_inputs, tmp_path):
    (tmp_path / ".progress").mkdir()
    with FileLock(tmp_path / ".progress/lock"), pytest.raises(UserError, match="Another physpatch"):
        physpatch.capture(toy_inputs.photos, out=tmp_path, **TOY_OPTIONS)
