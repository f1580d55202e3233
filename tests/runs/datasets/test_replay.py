"""`score IMAGE --on DATASET`, with a model whose predictions have a closed form."""

import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import physpatch
from physpatch import UserError
from physpatch.config import build_transform_ranges
from physpatch.eot.backgrounds import Background
from physpatch.eot.pipeline import EOTPipeline
from physpatch.models.preprocessing import Preprocessing
from tests.support.color_datasets import make_class_image, write_dataset
from tests.support.toy import TOY_MODEL, TOY_OPTIONS

# At a quarter of the side, this adds 128 / 16 = 8 levels to the mean of the green channel.
GREEN_PATCH = Image.new("RGB", (8, 8), (100, 228, 100))
OPTIONS = TOY_OPTIONS | {"digital": True, "scale": (0.25, 0.25)}


@pytest.fixture
def dataset(tmp_path):
    """Red images that the patch outweighs, and blue ones that it does not."""
    write_dataset(tmp_path / "data", range(4), labels=[0], contrast=6)
    return write_dataset(tmp_path / "data", range(2), labels=[2], contrast=12)


def test_each_class_has_its_closed_form_rate(dataset, tmp_path):
    result = physpatch.score(GREEN_PATCH, on=dataset, out=tmp_path / "out", **OPTIONS)
    rates = [(rate.label.name, rate.n, rate.success_rate) for rate in result.per_class]
    assert rates == [("red", 4, 1), ("blue", 2, 0)]
    assert (result.n, result.success_rate) == (6, pytest.approx(4 / 6))
    assert result.controls.bare.success_rate == 0
    assert result.controls.artwork.success_rate == result.success_rate  # The patch is plain.
    with (tmp_path / "out/results.csv").open() as file:
        assert [row["label_name"] for row in csv.DictReader(file)] == ["red", "blue"]


def test_unusable_images_are_counted_and_not_scored(dataset):
    make_class_image(2, seed=9).save(dataset / "red/mislabelled.png")
    shutil.copy(dataset / "red/0.png", dataset / "red/copy.png")
    (dataset / "red/broken.png").write_text("not an image")
    result = physpatch.score(GREEN_PATCH, on=dataset, **OPTIONS)
    assert result.n == 6
    assert sorted(result.dataset.skipped.values()) == [1, 1, 1]
    assert result.controls.clean_accuracy.success_rate == pytest.approx(6 / 7)


def test_target_class_and_other_labels_are_skipped(dataset):
    assert physpatch.score(GREEN_PATCH, on=dataset, target="blue", **OPTIONS).n == 4
    assert physpatch.score(GREEN_PATCH, on=dataset, label="blue", **OPTIONS).n == 2


def test_wrong_class_order_is_an_error_and_not_a_success(tmp_path):
    dataset = write_dataset(tmp_path / "data", range(4))
    options = OPTIONS | {"classes": ["green", "blue", "red"]}
    with pytest.raises(UserError, match="near chance"):
        physpatch.score(GREEN_PATCH, on=dataset, **options)


def test_image_requires_dataset():
    with pytest.raises(UserError, match="Pass a dataset as on"):
        physpatch.score(GREEN_PATCH, **TOY_OPTIONS)


def test_command_prints_each_class(run_cli, dataset, tmp_path):
    GREEN_PATCH.save(tmp_path / "patch.png")
    (tmp_path / "classes.txt").write_text("red\ngreen\nblue")
    result = run_cli(
        *("score", tmp_path / "patch.png", "--on", dataset, "--digital", "--scale", 0.25, 0.25),
        *("--model", TOY_MODEL, "--input-size", 32, "--classes", tmp_path / "classes.txt"),
    )
    assert "red 100%" in " ".join(result.stdout.split())


def test_digital_views_paste_exact_pixels_anywhere():
    generator = torch.Generator().manual_seed(0)
    patch = torch.rand(1, 4, 8, 8, generator=generator).clamp_min(0.1)
    patch[:, 3] = 1
    ranges = build_transform_ranges("default", {"digital": True, "scale": (0.25, 0.25)})
    eot = EOTPipeline([Background("", Image.new("RGB", (32, 32)))], ranges)
    views = eot.render(patch, eot.sampler.sample(100, generator), Preprocessing((32, 32), (32, 32)))
    origins = []
    for view in views:
        top, left = (view[0] > 0.05).nonzero()[0].tolist()
        torch.testing.assert_close(
            view[:, top : top + 8, left : left + 8], patch[0, :3], atol=1e-3, rtol=0
        )
        origins.append((top, left))
    assert (np.min(origins), np.max(origins)) == (0, 24)
