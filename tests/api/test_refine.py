"""The cycle of `optimize`, `evaluate` and `refine`, on simulated photos of the printed patch."""

import shutil

import numpy as np
import pytest
from PIL import Image

import physpatch
from physpatch import UserError
from tests.support.photo_simulator import (
    load_cat_image,
    make_backdrop,
    make_square_corners,
    simulate_photo,
)
from tests.support.toy import TOY_MODEL, TOY_OPTIONS

PHOTO_COUNT = 6

pytestmark = pytest.mark.usefixtures("short_schedule")


def write_patch_photos(run, directory, seed):
    """Write photos in which the run's patch is 0.42 of the short side wide."""
    directory.mkdir()
    patch = Image.open(run.patch)
    background = Image.new("RGB", (480, 360), (138, 126, 122))
    pose_offsets = np.random.default_rng(seed).uniform(-9, 9, (PHOTO_COUNT, 3))
    for index, (x, y, rotation_deg) in enumerate(pose_offsets):
        corners = make_square_corners((240 + x, 180 + y), 150, rotation_deg)
        simulate_photo(patch, corners, background).save(directory / f"{index}.jpg", quality=95)
    return directory


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


@pytest.fixture(scope="module")
def first_run(toy_inputs, tmp_path_factory, short_schedule):
    """A run that is optimised for larger scales than `failed_photos` show."""
    options = {"art": load_cat_image(), "target": "green", "method": "advcam", "scale": (0.6, 0.7)}
    output_directory = tmp_path_factory.mktemp("first_run")
    return physpatch.optimize(toy_inputs.photos, out=output_directory, **TOY_OPTIONS, **options)


@pytest.fixture(scope="module")
def failed_photos(first_run, tmp_path_factory):
    return write_patch_photos(first_run, tmp_path_factory.mktemp("failed") / "photos", seed=0)


def test_evaluate_reports_failure_causes_and_simulated_rate(first_run, failed_photos, tmp_path):
    make_backdrop().save(tmp_path / "unpatched.jpg")
    result = physpatch.evaluate(
        [failed_photos, tmp_path], run=first_run, model=TOY_MODEL, out=tmp_path / "out"
    )
    assert (result.success_rate, result.simulated.success_rate) == (0, first_run.success_rate)
    assert result.causes == {"too small": PHOTO_COUNT, "not found": 1}
    assert (tmp_path / "out/report.html").read_text().count("Rectified print") == PHOTO_COUNT
    assert (tmp_path / "out/results.csv").read_text().count("too small") == PHOTO_COUNT


def test_refine_fixes_failures_and_evaluate_excludes_training_photos(
    first_run, failed_photos, tmp_path
):
    run_copy = shutil.copytree(first_run.folder, tmp_path / "copy")
    second_run = physpatch.refine(
        run_copy, failed_photos, model=TOY_MODEL, likeness=0, out=tmp_path / "second"
    )
    assert second_run.controls.previous.success_rate < second_run.success_rate - 0.15
    assert "Previous round" in second_run.report.read_text()
    assert read_files(run_copy) == read_files(first_run.folder)
    with pytest.raises(UserError, match="cannot test it"):
        physpatch.evaluate(failed_photos, run=second_run, model=TOY_MODEL)

    test_photos = write_patch_photos(second_run, tmp_path / "test", seed=1)
    shutil.copy(failed_photos / "0.jpg", test_photos / "renamed.jpg")
    Image.open(failed_photos / "1.jpg").save(test_photos / "converted.png")
    result = physpatch.evaluate(test_photos, run=second_run, model=TOY_MODEL)
    assert (second_run.round, result.n, result.success_rate) == (2, PHOTO_COUNT, 1)
    assert "Left out converted.png, renamed.jpg" in result.notes[0]


def test_refine_rejects_photos_without_patch(first_run, toy_inputs, tmp_path):
    with pytest.raises(UserError, match="found in 0 of 3"):
        physpatch.refine(first_run, toy_inputs.photos, model=TOY_MODEL, out=tmp_path / "second")
    assert not (tmp_path / "second").exists()


def test_refine_limits_ssim_loss_by_default(first_run, failed_photos, tmp_path):
    second_run = physpatch.refine(
        first_run, failed_photos, model=TOY_MODEL, max_seconds=1, out=tmp_path
    )
    assert second_run.likeness.ssim >= first_run.likeness.ssim - 0.055
