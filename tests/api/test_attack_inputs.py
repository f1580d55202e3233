"""`attack` with label tables, numeric class directories and in-memory images."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.imaging.conversion import to_tensor
from tests.support.classifiers import FunctionModule, compute_color_logits
from tests.support.images import make_noisy_image


@pytest.mark.parametrize(
    "table",
    [
        "file,label\na.png,1\nb.png,red\n",
        "red;b;\r\ngreen;a;\r\n",
        "Survey,,\nfile,label,\na,1,\nb,0,\n",
    ],
)
def test_labels_csv_assigns_classes_in_a_flat_directory(tmp_path, table):
    make_noisy_image((0, 200, 0)).save(tmp_path / "a.png")
    make_noisy_image((0, 0, 200)).save(tmp_path / "b.png")
    (tmp_path / "labels.csv").write_text(table)
    result = physpatch.attack(
        "pgd",
        tmp_path,
        model=FunctionModule(compute_color_logits),
        classes=["red", "green", "blue"],
        input_size=16,
        out=tmp_path / "out",
    )
    assert [image.label.name for image in result.images] == ["green", "red"]


@pytest.mark.parametrize("sort_key", [int, str])
def test_numeric_class_directories_follow_the_training_order(tmp_path, sort_key):
    # Directory n contains grey level 20 * n, and the model predicts the nearest level.
    class_levels = torch.tensor(sorted(range(12), key=sort_key)) * 20 / 255
    model = FunctionModule(
        lambda images: -200 * (images.mean((1, 2, 3))[:, None] - class_levels).square()
    )
    dataset = tmp_path / "dataset"
    for index in range(12):
        (dataset / str(index)).mkdir(parents=True)
        Image.new("L", (8, 8), 20 * index).save(dataset / str(index) / "a.png")
    result = physpatch.attack("pgd", dataset, model=model, input_size=8, out=tmp_path / "out")
    assert result.clean_accuracy.success_rate == 1


def test_in_memory_images_are_accepted_under_inference_mode(tmp_path):
    image = make_noisy_image((126, 120, 0), (16, 16))
    with torch.inference_mode():
        identity = nn.Conv2d(3, 3, 1)
        identity.weight[:, :, 0, 0] = torch.eye(3)
        identity.bias[:] = 0
        model = nn.Sequential(identity, FunctionModule(compute_color_logits))
        for index, source in enumerate([image, np.asarray(image), to_tensor(image)]):
            result = physpatch.attack(
                "pgd", source, model=model, input_size=16, out=tmp_path / str(index)
            )
            assert result.success_rate == 1
            assert Image.open(result.folder / "clean/0000.png").tobytes() == image.tobytes()


def test_normalized_tensor_is_rejected():
    normalized_image = to_tensor(make_noisy_image((126, 120, 0), (16, 16))) * 4 - 2
    with pytest.raises(UserError, match="before any normalisation"):
        physpatch.evaluate(normalized_image, label=0, model=FunctionModule(compute_color_logits))
