"""A torch `Dataset` or `DataLoader` as the images of a path-based function."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchvision.transforms.functional import to_pil_image

import physpatch
from physpatch import UserError
from physpatch.io.sources import resolve_sources
from tests.support.toy import TOY_OPTIONS

COLORS = [[131, 125, 60], [60, 160, 60], [60, 122, 130]]
IMAGES = (torch.tensor(COLORS) / 255)[..., None, None].expand(-1, -1, 32, 32)
LABELS = [0, 0, 2]  # The second image is green, and is labelled red.
PAIRS = TensorDataset(IMAGES, torch.tensor(LABELS))


class FunctionDataset(Dataset):
    def __init__(self, get_sample, length=3):
        self.get_sample = get_sample
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get_sample(index % 3)  # It never raises IndexError.


class StreamDataset(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS, strict=True)


DICTS = FunctionDataset(lambda index: {"image": IMAGES[index], "label": LABELS[index]})
NAMES = FunctionDataset(lambda index: (IMAGES[index], "abc"[index]))


@pytest.mark.parametrize(
    ("dataset", "labels"),
    [
        (PAIRS, LABELS),
        (DICTS, LABELS),
        (StreamDataset(), LABELS),
        (FunctionDataset(lambda index: (to_pil_image(IMAGES[index]), np.int64(index))), [0, 1, 2]),
        (FunctionDataset(lambda index: (IMAGES[index], {"boxes": None})), [None] * 3),
        (TensorDataset(IMAGES), [None] * 3),
        (DataLoader(PAIRS, batch_size=2), LABELS),
        (DataLoader(PAIRS, batch_size=None), LABELS),
        (DataLoader(PAIRS, batch_size=2, collate_fn=list), LABELS),
        (DataLoader(PAIRS, 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True))), LABELS),
        (DataLoader(DICTS, batch_size=2), LABELS),
        (DataLoader(NAMES, batch_size=2), ["a", "b", "c"]),
        (DataLoader(IMAGES, batch_size=2), [None] * 3),
        (DataLoader(TensorDataset(IMAGES), batch_size=2), [None] * 3),
    ],
)
def test_images_and_labels_are_read_in_order(dataset, labels):
    sources = resolve_sources(dataset, "images")
    assert [list(source.image.getpixel((0, 0))) for source in sources] == COLORS
    assert [source.label for source in sources] == labels


def test_float_samples_are_not_retained():
    references = []

    def get_sample(index):
        assert sum(reference() is not None for reference in references) <= 2
        image = IMAGES[index].clone()
        references.append(weakref.ref(image))
        return image

    assert len(resolve_sources(FunctionDataset(get_sample, length=10), "images")) == 10


def test_attack_uses_dataset_labels_as_true_labels(tmp_path):
    result = physpatch.attack("pgd", DataLoader(PAIRS, 2), out=tmp_path, **TOY_OPTIONS)
    assert [image.label.index for image in result.images] == LABELS
    assert [image.status for image in result.images] == ["attacked", "already wrong", "attacked"]
    relabelled = TensorDataset(IMAGES, torch.arange(3))
    with pytest.raises(UserError, match="label"):
        physpatch.attack("pgd", relabelled, out=tmp_path, **TOY_OPTIONS)


def test_evaluate_accepts_dataset():
    result = physpatch.evaluate(PAIRS, label="red", **TOY_OPTIONS)
    assert (result.n, result.success_rate) == (3, pytest.approx(2 / 3, abs=1e-3))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (TensorDataset((IMAGES - 0.5) / 0.25), "remove Normalize"),
        (TensorDataset(IMAGES, torch.tensor([0, 1, 3])), r"images\[2\]> has the label 3"),
        (FunctionDataset(lambda index: {"text": index}), "contains no image"),
        (FunctionDataset(None, length=0), "No images"),
        (Dataset(), "no length"),
    ],
)
def test_invalid_dataset_is_rejected(dataset, message, tmp_path):
    with pytest.raises(UserError, match=message):
        physpatch.attack("pgd", dataset, out=tmp_path / "out", **TOY_OPTIONS)
    assert not (tmp_path / "out").exists()
