import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

import physpatch
from physpatch import UserError
from physpatch.io.datasets import find_images
from physpatch.io.discovery import find_media
from physpatch.io.images import read_image, read_image_size
from physpatch.io.sources import compute_source_digest, resolve_source, resolve_sources
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_OPTIONS

IMAGE = make_noisy_image((160, 60, 60), (12, 8))
PIXELS = np.array(IMAGE)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255


def make_image_with_info(mode, **info):
    image = IMAGE.convert(mode)
    image.info = info
    return image


def make_swapped_profile():
    """Return an ICC profile that is sRGB with the red and blue primaries swapped."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


PIL_IMAGES = {
    **{mode: IMAGE.convert(mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
    "16-bit": Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257),
    "transparent palette entry": make_image_with_info(
        "P", transparency=IMAGE.convert("P").getpixel((0, 0))
    ),
    "ICC profile": make_image_with_info("RGB", icc_profile=make_swapped_profile()),
}


@pytest.mark.parametrize("image", PIL_IMAGES.values(), ids=PIL_IMAGES)
def test_pil_image_has_same_pixels_as_its_png_file(tmp_path, image):
    image.save(tmp_path / "a.png")
    assert read_image(resolve_source(image, "art")) == read_image(tmp_path / "a.png")


def test_pil_image_orientation_is_applied():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    source = resolve_source(make_image_with_info("RGB", exif=exif.tobytes()), "art")
    assert read_image(source) == IMAGE.rotate(-90, expand=True)
    assert read_image_size(source) == (8, 12)


@pytest.mark.parametrize(
    "array",
    [PIXELS, PIXELS / 255, TENSOR.numpy(), TENSOR, TENSOR[None], TENSOR.clone().requires_grad_()],
    ids=["uint8", "float", "channels first", "tensor", "batch of one", "requires grad"],
)
def test_array_layouts_resolve_to_same_image(array):
    assert read_image(resolve_source(array, "art")) == IMAGE


def test_in_memory_image_is_isolated_from_caller_and_reader():
    image = IMAGE.copy()
    source = resolve_source(image, "art")
    image.paste("black", (0, 0, 4, 4))
    read_image(source).paste("black", (0, 0, 4, 4))
    assert read_image(source) == IMAGE


def test_equal_in_memory_images_are_distinct_sources_with_equal_digests():
    sources = resolve_sources([torch.stack([TENSOR, TENSOR]), 1 - TENSOR], "photos")
    expected_names = ["0000.png", "0001.png", "0002.png"]
    assert resolve_sources(sources, "photos") == find_media(sources) == sources
    assert [source.name for source in sources] == expected_names
    assert [item.name for item in find_images(sources)] == expected_names
    first_digest, copy_digest, other_digest = map(compute_source_digest, sources)
    assert first_digest == copy_digest != other_digest


def test_paths_resolve_without_file_access():
    assert resolve_sources(iter(["a.png", Path("b")]), "photos") == [Path("a.png"), Path("b")]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([IMAGE, "a.png"], "art mixes paths and in-memory images"),
        ([IMAGE, IMAGE], "art contains 2 images"),
        (IMAGE.convert("I"), "<in-memory art>: it has signed or 32-bit integer samples"),
        (3, "art contains a value of type int"),
        (np.zeros((8, 8, 7)), r"art has shape \(8, 8, 7\)"),
        (torch.full((3, 8, 8), -2.0), "art has float32 values from -2 to -2"),
    ],
)
def test_invalid_input_error_names_keyword(value, message):
    with pytest.raises(UserError, match=message):
        resolve_source(value, "art")


def test_attack_on_tensor_creates_no_temporary_directory(tmp_path, monkeypatch):
    def fail_test(*_args, **_kwargs):
        pytest.fail("A temporary directory was created.")

    monkeypatch.setattr(tempfile, "mkdtemp", fail_test)
    result = physpatch.attack("pgd", TENSOR, out=tmp_path, steps=1, **TOY_OPTIONS)
    assert [image.file for image in result.images] == ["0000.png"]
