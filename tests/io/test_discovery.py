"""Directories are read as torchvision's ImageFolder reads them, and nothing is skipped silently."""

import shutil
from pathlib import Path

import pytest
from torchvision.datasets import ImageFolder

import physpatch
from physpatch import UserError
from physpatch.io.datasets import find_images
from physpatch.io.discovery import find_media
from physpatch.runs.audit.cases import list_object_directories
from tests.support.images import make_noisy_image
from tests.support.paths import STORED_DIRECTORY
from tests.support.toy import TOY_MODEL, TOY_OPTIONS

# The toy model classifies these colours as 0, 1 and 2.
CLASS_COLORS = (160, 60, 60), (60, 160, 60), (60, 60, 160)


def write_image(path, class_index=0, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_noisy_image(CLASS_COLORS[class_index], (32, 32), seed).save(path)


def list_samples(root):
    return sorted((str(item.source), item.label) for item in find_images(root))


@pytest.fixture
def dataset_directory(tmp_path):
    """Three classes, with other tools' JSON files, a Netpbm image and symbolic links."""
    root = tmp_path / "dataset"
    write_image(root / "ant/1.png")
    for name in "results.json", "run.json", "audit.json", "scene.json", "report.html":
        (root / "ant" / name).write_text('{"accuracy": 0.9}')
    (root / "ant/.progress").mkdir()
    write_image(root / "bee/1.ppm", 1)
    write_image(tmp_path / "external/cow/1.png", 2)
    write_image(tmp_path / "external/nested/2.png", 2, seed=1)
    (root / "cow").symlink_to(tmp_path / "external/cow")
    (root / "cow/nested").symlink_to(tmp_path / "external/nested")
    return root


def test_find_media_skips_sidecars_live_photo_clips_and_duplicates(tmp_path):
    names = ["A.HEIC", "A.MOV", "A.AAE", "._A.HEIC", ".DS_Store", "Thumbs.db", "b.mp4", "c é.jpg"]
    for name in names:
        (tmp_path / name).touch()
    files = find_media([tmp_path, tmp_path / "b.mp4"])
    assert [file.name for file in files] == ["A.HEIC", "b.mp4", "c é.jpg"]


def test_find_media_rejects_unlisted_subdirectory_with_images(dataset_directory):
    write_image(dataset_directory / "1.png")
    with pytest.raises(UserError, match="subdirectory ant"):
        find_media(dataset_directory)
    with pytest.raises(UserError, match="subdirectory nested"):
        find_media(dataset_directory / "cow")
    assert find_media(dataset_directory / "bee") == [dataset_directory / "bee/1.ppm"]


def test_find_images_matches_image_folder(dataset_directory, caplog):
    make_noisy_image(CLASS_COLORS[0]).convert("L").save(dataset_directory / "ant/2.pgm")
    reference = ImageFolder(dataset_directory)
    expected = sorted((path, reference.classes[index]) for path, index in reference.samples)
    assert len(expected) == 5
    assert list_samples(dataset_directory) == expected
    assert not caplog.messages


def test_audit_lists_image_folder_classes_and_files(dataset_directory):
    reference = ImageFolder(dataset_directory)
    directories = list_object_directories(dataset_directory, dataset_directory / "ant/audit")
    assert [directory.name for directory in directories] == reference.classes
    files = find_media(directories, recursive=True)
    assert list(map(str, files)) == [path for path, _ in reference.samples]


@pytest.mark.parametrize("first_class", ["populated", "empty", "hidden"])
def test_attack_uses_image_folder_indices(dataset_directory, tmp_path, first_class):
    if first_class == "empty":
        (dataset_directory / "ant/1.png").unlink()
    elif first_class == "hidden":
        (dataset_directory / "ant").rename(dataset_directory / ".ant")
    expected = ImageFolder(dataset_directory, allow_empty=True).class_to_idx
    result = physpatch.attack(
        "pgd", dataset_directory, out=tmp_path / "out", model=TOY_MODEL, input_size=32, steps=1
    )
    labels = {Path(image.file).parts[0]: image.label.index for image in result.images}
    assert {"bee": 1, "cow": 2}.items() <= labels.items() <= expected.items()
    assert result.clean_accuracy.success_rate == 1


def test_augment_preserves_image_folder_indices(dataset_directory, tmp_path):
    (dataset_directory / "bat").mkdir()
    result = physpatch.augment(
        dataset_directory, stickers=STORED_DIRECTORY / "run", out=tmp_path / "out"
    )
    augmented = ImageFolder(tmp_path / "out", allow_empty=True)
    assert augmented.class_to_idx == {"ant": 0, "bat": 1, "bee": 2, "cow": 3}
    assert result.images == 4
    assert augmented.targets == [0] * 3 + [2] * 3 + [3] * 6


def test_skipped_entries_are_logged_with_reason(dataset_directory, caplog):
    expected = list_samples(dataset_directory)
    (dataset_directory / "loop").symlink_to(".")
    (dataset_directory / "cow/nested/parent").symlink_to(dataset_directory / "cow")
    (dataset_directory / "bee/dangling").symlink_to("missing")
    (dataset_directory / "bee/2.dng").touch()
    write_image(dataset_directory / "bee/.ipynb_checkpoints/1.png")
    shutil.copytree(STORED_DIRECTORY / "run", dataset_directory / "bee/run")
    assert list_samples(dataset_directory) == expected
    assert {message.split(" (")[1] for message in caplog.messages} == {
        "symbolic link to a parent directory): loop, cow/nested/parent",
        "broken symbolic link): bee/dangling",
        "unsupported file type): bee/2.dng",
        "hidden): bee/.ipynb_checkpoints",
        "physpatch output): bee/run",
    }


@pytest.mark.parametrize("output_name", ["out", "red/out"])
def test_output_directory_is_not_read_as_input(tmp_path, output_name):
    write_image(tmp_path / "red/1.png")
    output_directory = tmp_path / output_name
    physpatch.attack("pgd", tmp_path, out=output_directory, steps=1, **TOY_OPTIONS)
    expected = [(str(tmp_path / "red/1.png"), "red")]
    assert list_samples(tmp_path) == expected

    shutil.rmtree(output_directory / ".progress")
    assert list_samples(tmp_path) == expected
    assert list_object_directories(tmp_path, tmp_path / "audit") == [tmp_path / "red"]
    assert find_media(tmp_path / "red") == [tmp_path / "red/1.png"]

    # Redirecting the output of `--json` can put a record in a class directory.
    shutil.copy(output_directory / "results.json", tmp_path / "red")
    assert list_samples(tmp_path) == expected


def test_scene_directory_is_a_class_but_is_skipped_beside_photos(tmp_path):
    shutil.copytree(STORED_DIRECTORY / "scene", tmp_path / "wall")
    assert list_samples(tmp_path) == [(str(tmp_path / "wall/wall.jpg"), "wall")]
    write_image(tmp_path / "1.png")
    assert find_media(tmp_path) == [item.source for item in find_images(tmp_path)]
    assert find_media(tmp_path) == [tmp_path / "1.png"]
