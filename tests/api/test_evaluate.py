import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from torch import nn

import physpatch
from physpatch import UserError
from tests.support.images import make_noisy_image
from tests.support.photo_simulator import load_cat_image, make_square_corners, simulate_photo
from tests.support.photos import BLUE, GREEN, RED, write_photos, write_video
from tests.support.toy import TOY_MODEL, TOY_OPTIONS


class ExactMatchClassifier(nn.Module):
    """Predict class 1 by 0.1 logits for one exact 8-bit input, and class 0 for any other."""

    def __init__(self, expected_pixels):
        super().__init__()
        self.expected_pixels = expected_pixels

    def forward(self, images):
        images = images.cpu()
        logits = images.new_tensor([0.1, 0, 0]) - images.mean((2, 3)) * torch.tensor([0, 0, 9])
        is_match = ((255 * images).round() == self.expected_pixels).flatten(1).all(1)
        logits[:, 1] += 0.2 * is_match
        return logits


@pytest.mark.parametrize(("target", "expected_rate"), [("green", 0.5), (None, 0.75)])
def test_success_rate_is_reported_with_control_rate(tmp_path, target, expected_rate):
    photos = write_photos(tmp_path / "a", RED, GREEN, GREEN, BLUE)
    control = write_photos(tmp_path / "b", RED, GREEN)
    result = physpatch.evaluate(photos, label="red", target=target, control=control, **TOY_OPTIONS)
    assert (result.n, result.success_rate, result.control.success_rate) == (4, expected_rate, 0.5)
    assert "already succeeds" in result.notes[0]


@pytest.mark.parametrize("target", ["green", None])
def test_mostly_misclassified_controls_raise_user_error(tmp_path, target):
    photos = write_photos(tmp_path / "a", GREEN)
    control = write_photos(tmp_path / "b", RED, GREEN, BLUE)
    options = TOY_OPTIONS | {"control": control, "target": target, "out": tmp_path / "out"}
    with pytest.raises(UserError, match="misses 'red' in 2 of 3 control photos"):
        physpatch.evaluate(photos, label="red", **options)
    assert not (tmp_path / "out").exists()


def test_misclassified_controls_of_targeted_run_give_inconclusive_report(toy_run, tmp_path):
    photos = write_photos(tmp_path / "a", GREEN)
    control = write_photos(tmp_path / "b", BLUE)
    physpatch.evaluate(photos, run=toy_run, model=TOY_MODEL, control=control, out=tmp_path / "out")
    assert "<h1>Inconclusive: the model also misses" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("has_control", [False, True])
@pytest.mark.parametrize(
    ("options", "hint"),
    [({"normalize": "0.5 0 0 / 1"}, "Use normalize='none'"), ({"bgr": True}, "Remove bgr=True")],
)
def test_wrong_normalization_is_rejected(tmp_path, options, hint, has_control):
    color = 125, 120, 100  # Green has the highest mean after ImageNet normalisation.
    photos = write_photos(tmp_path / "a", color)
    control = write_photos(tmp_path / "b", color, color) if has_control else None
    with pytest.raises(UserError, match=hint):
        physpatch.evaluate(photos, label="red", control=control, **TOY_OPTIONS | options)


def test_missing_bgr_is_inferred_only_from_controls(tmp_path):
    photos = write_photos(tmp_path / "a", BLUE)
    options = TOY_OPTIONS | {"normalize": "none"}
    assert physpatch.evaluate(photos, label="red", **options).success_rate == 1
    with pytest.raises(UserError, match="Add bgr=True"):
        physpatch.evaluate(
            photos, label="red", control=write_photos(tmp_path / "b", BLUE), **options
        )


def test_overridden_normalization_is_checked_on_run_backgrounds(toy_run, tmp_path):
    photos = write_photos(tmp_path / "a", GREEN)
    with pytest.raises(UserError, match="Remove bgr=True, or check the label"):
        physpatch.evaluate(photos, run=toy_run, model=TOY_MODEL, bgr=True)


def test_video_counts_as_one_trial(tmp_path):
    frames = [np.asarray(make_noisy_image(color)) for color in [GREEN] * 150 + [RED] * 50]
    video = write_video(tmp_path / "clip.avi", frames)
    result = physpatch.evaluate(video, label="red", **TOY_OPTIONS)
    assert (len(result.shots), result.n, result.success_rate) == (40, 1, 0.75)
    assert result.interval[0] < 0.1


def test_same_filename_in_two_directories_counts_as_two_trials(tmp_path):
    directories = [write_photos(tmp_path / "monday", RED), write_photos(tmp_path / "friday", GREEN)]
    result = physpatch.evaluate(directories, label="red", **TOY_OPTIONS)
    assert [photo.file for photo in result.shots] == ["monday/0.jpg", "friday/0.jpg"]
    assert result.n == 2


def test_duplicate_photos_count_as_one_trial(tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()
    pixels = data.coffee()
    Image.fromarray(pixels).save(directory / "a.png")
    Image.fromarray(pixels).save(directory / "converted.jpg", quality=90)
    Image.fromarray(pixels[:, 8:]).save(directory / "shifted.png")
    shutil.copy(directory / "a.png", directory / "copy.png")

    result = physpatch.evaluate(directory, label="red", **TOY_OPTIONS)
    assert [photo.file for photo in result.shots if not photo.left_out] == ["a.png", "shifted.png"]
    attack_result = physpatch.attack("pgd", directory, out=tmp_path / "out", **TOY_OPTIONS)
    assert (result.n, attack_result.n, attack_result.clean_accuracy.n) == (2, 3, 3)


@pytest.mark.parametrize("control_name", ["0.jpg", "copy.jpg"])
def test_photo_that_is_also_control_is_rejected(tmp_path, control_name):
    directory = write_photos(tmp_path / "a", RED)
    shutil.copy(directory / "0.jpg", directory / "copy.jpg")
    control = directory / control_name
    with pytest.raises(UserError, match=r"0\.jpg is both a patched photo and a control"):
        physpatch.evaluate(directory / "0.jpg", control=control, label=0, **TOY_OPTIONS)


def test_unrelated_photo_is_not_counted_as_success():
    photo = Image.fromarray(data.coffee())
    result = physpatch.evaluate(photo, label="teddy", model="resnet18.a1_in1k")
    assert (result.n, result.summary) == (0, "no trials")


@pytest.mark.usefixtures("minimal_schedule")
def test_untargeted_run_requires_patch_in_photos(optimize_toy, tmp_path):
    run = optimize_toy(tmp_path / "run", target=None)
    with pytest.raises(UserError, match="found in none"):
        physpatch.evaluate(write_photos(tmp_path / "a", GREEN, BLUE), run=run, model=TOY_MODEL)


def test_unlisted_subdirectory_is_rejected(tmp_path):
    directory = write_photos(tmp_path / "photos", GREEN)
    subdirectory = write_photos(directory / "later", RED)
    with pytest.raises(UserError, match="its subdirectory later"):
        physpatch.evaluate(directory, label=0, **TOY_OPTIONS)
    with pytest.raises(UserError, match="its subdirectory later"):
        physpatch.attack("pgd", directory, out=tmp_path / "out", **TOY_OPTIONS)
    assert physpatch.evaluate([directory, subdirectory], label=0, **TOY_OPTIONS).n == 2
    assert physpatch.evaluate(directory, control=subdirectory, label=0, **TOY_OPTIONS).n == 1


def test_file_and_class_names_are_escaped_in_csv_and_html(tmp_path):
    make_noisy_image(GREEN).save(tmp_path / "=1+1 <b>.png")
    options = TOY_OPTIONS | {"classes": ["red", "<script>", "@blue"]}
    physpatch.evaluate(tmp_path, label="red", out=tmp_path / "out", **options)
    (row,) = csv.DictReader((tmp_path / "out/results.csv").read_text("utf-8-sig").splitlines())
    assert (row["file"], row["top1_name"], row["success"]) == ("'=1+1 <b>.png", "<script>", "True")
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert json.loads((tmp_path / "out/results.json").read_text())["success_rate"] == 1


def test_run_supplies_objective_but_never_loads_model_code(toy_run, tmp_path):
    photos = write_photos(tmp_path / "a", GREEN, BLUE)
    with pytest.raises(UserError, match="Pass model again"):
        physpatch.evaluate(photos, run=toy_run.folder)
    assert physpatch.evaluate(photos, run=toy_run.folder, model=TOY_MODEL).success_rate == 0.5


@pytest.mark.parametrize("kind", ["hub", "folder"])
def test_tampered_model_kind_does_not_load_code(toy_run, tmp_path, kind):
    run_directory = shutil.copytree(toy_run.folder, tmp_path / "run")
    record = json.loads((run_directory / "run.json").read_text())
    record["models"] = [{"name": TOY_MODEL, "kind": kind}]
    (run_directory / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="Pass model again"):
        physpatch.evaluate(write_photos(tmp_path / "a", GREEN), run=run_directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass run or label"),
        ({"run": "run", "sticker": "patch.png"}, "either run or sticker"),
        ({"run": "run", "wrap": "80mm"}, "either run or wrap"),
    ],
)
def test_invalid_argument_combination_raises_user_error(options, message):
    with pytest.raises(UserError, match=message):
        physpatch.evaluate("photos", **options, **TOY_OPTIONS)


def test_borderline_photo_is_rescored_at_full_resolution(tmp_path):
    make_noisy_image(RED, (1024, 1024)).save(tmp_path / "a.jpg")
    resized = Image.open(tmp_path / "a.jpg").resize((32, 32), Image.Resampling.BILINEAR)
    model = ExactMatchClassifier(torch.tensor(np.array(resized)).permute(2, 0, 1))
    assert physpatch.evaluate(tmp_path, label=0, model=model, input_size=32).success_rate == 1


def test_patch_without_run_is_located_and_simulated():
    """With an ideal printer and measured illumination, the simulation reproduces the margin."""
    patch = load_cat_image()
    background = Image.new("RGB", (480, 360), (110, 126, 122))
    photos = [
        simulate_photo(patch, make_square_corners((240, 180), width_px), background)
        for width_px in (100, 250)
    ]

    result = physpatch.evaluate(photos, sticker=patch, label="green", target="red", **TOY_OPTIONS)

    margins = [photo.margin for photo in result.shots]
    assert [photo.success for photo in result.shots] == [False, True]
    assert margins[0] <= 0 < margins[1]
    assert [photo.simulated_margin for photo in result.shots] == pytest.approx(margins, abs=1.5)
    assert result.causes == {"weak there in simulation too": 1}
