"""`augment`: the training set that it writes."""

import errno
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

import physpatch
from physpatch import UserError
from tests.support.images import make_noisy_image
from tests.support.schedules import use_minimal_schedule
from tests.support.toy import TOY_OPTIONS


@pytest.fixture
def train_directory(tmp_path):
    directory = tmp_path / "train"
    for name in "cat/a.png", "cat/a.jpg", "dog/near/b.png":
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (120, 90), "black").save(directory / name)
    (directory / "dog/bad.jpg").write_text("not an image")
    return directory


@pytest.fixture
def audit(toy_inputs, tmp_path):
    (tmp_path / "objects/red").mkdir(parents=True)
    make_noisy_image((129, 122, 122)).save(tmp_path / "objects/red/1.png")
    options = TOY_OPTIONS | {"art": toy_inputs.art, "prior": "none"}
    with use_minimal_schedule():
        return physpatch.audit(tmp_path / "objects", out=tmp_path / "audit", **options)


def test_augment_writes_image_folder_with_true_labels(train_directory, audit, toy_run, tmp_path):
    stickers = [audit.folder, toy_run.folder]
    result = physpatch.augment(train_directory, stickers=stickers, out=tmp_path / "out")
    dataset = ImageFolder(tmp_path / "out")
    assert (dataset.classes, dataset.targets) == (["cat", "dog"], [0] * 6 + [1] * 3)
    assert result.written == 9
    assert [unreadable.file for unreadable in result.unreadable] == ["dog/bad.png"]
    for (file, _), (image, _) in zip(dataset.samples, dataset, strict=True):
        changed_fraction = (np.asarray(image).max(2) > 40).mean()
        if file.endswith("-clean.jpg"):
            assert changed_fraction == 0
        else:
            assert 0 < changed_fraction < 0.5


def test_augment_rejects_unlabeled_images(train_directory, toy_run, tmp_path):
    with pytest.raises(UserError, match="has no label"):
        physpatch.augment(train_directory / "cat", stickers=toy_run, out=tmp_path / "out")


def test_full_disk_leaves_no_partial_dataset(train_directory, toy_run, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes
    free_file_counts = iter([2, 1])

    def write_until_full(path, content):
        if not next(free_file_counts, 0):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.raises(UserError, match="No space left"):
        physpatch.augment(train_directory, stickers=toy_run, out=tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []
