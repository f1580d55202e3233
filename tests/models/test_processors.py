"""Preprocessing and logits match those of timm and transformers."""

from pathlib import Path

import pytest
import timm
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoImageProcessor, AutoModelForImageClassification

from physpatch.imaging.conversion import to_tensor
from physpatch.models.classes import ClassNames
from physpatch.models.processors import from_image_processor, from_timm_config
from tests.support.classifiers import COFFEE_PHOTO, load_single_model, predict_logits

PORTRAIT_PHOTO = COFFEE_PHOTO.resize((333, 517))


def get_cached_directory(repository):
    """Return a snapshot that is already downloaded, so that the reference needs no network."""
    return Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))


def create_timm_transform(model):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "timm/resnet18.a1_in1k"])
@torch.no_grad()
def test_timm_model_matches_reference_logits(name):
    photos = COFFEE_PHOTO, PORTRAIT_PHOTO
    classifier = load_single_model(name)
    actual = torch.cat([predict_logits(classifier, photo) for photo in photos])
    weights = get_cached_directory("timm/resnet18.a1_in1k") / "model.safetensors"
    reference = timm.create_model(
        "resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay={"file": str(weights)}
    ).eval()
    transform = create_timm_transform(reference)
    expected = reference(torch.stack([transform(photo) for photo in photos]))
    assert torch.allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
@torch.no_grad()
def test_transformers_model_matches_reference_logits(name):
    classifier = load_single_model(name)
    images = classifier.preprocessing.preprocess_photos([COFFEE_PHOTO])
    actual = classifier.predict(images)
    directory = get_cached_directory(name)
    inputs = AutoImageProcessor.from_pretrained(directory)(COFFEE_PHOTO, return_tensors="pt")
    expected = AutoModelForImageClassification.from_pretrained(directory)(**inputs).logits
    assert torch.allclose(actual, expected, atol=0.05)
    assert classifier.forward(images).argmax() == expected.argmax()
    assert classifier.classes.is_compatible_with(ClassNames.create_default(1000))


def test_local_timm_directory_provides_classes_and_preprocessing(tmp_path):
    network = timm.create_model("test_resnet", num_classes=2).eval()
    config = {"label_names": ["good", "faulty"]}
    timm.models._hub.save_for_hf(network, tmp_path, model_config=config, safe_serialization=True)
    expected = network(create_timm_transform(network)(COFFEE_PHOTO)[None])
    classifier = load_single_model(tmp_path)
    assert classifier.classes.find_index("Faulty") == 1
    assert torch.allclose(predict_logits(classifier, COFFEE_PHOTO), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Levit", {}),  # It resizes to more than its configured `size`.
        ("MobileViT", {"size": {"shortest_edge": 288}}),  # It outputs BGR.
        ("ConvNext", {"size": {"shortest_edge": 384}}),  # It stretches at 384 pixels or more.
        ("DeiT", {}),
        ("EfficientNet", {}),
        ("PoolFormer", {}),
        ("ViT", {"size": {"width": 64, "height": 48}}),
    ],
)
def test_measured_preprocessing_matches_image_processor(family, settings):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    preprocessing, normalization = from_image_processor(processor)
    for photo in COFFEE_PHOTO, PORTRAIT_PHOTO:
        expected = processor(photo, return_tensors="pt").pixel_values
        actual = normalization(to_tensor(preprocessing.transform_image(photo)))
        assert (actual - expected).abs().mean() < 0.01 * expected.std()


def test_image_processor_with_variable_output_size_is_unsupported():
    assert from_image_processor(transformers.TextNetImageProcessor()) is None


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_preprocessing_matches_timm_crop_mode(crop_mode):
    config = timm.data.resolve_data_config({"crop_mode": crop_mode, "crop_pct": 0.9333})
    preprocessing, normalization = from_timm_config(config)
    expected = timm.data.create_transform(**config)(COFFEE_PHOTO)
    actual = normalization(to_tensor(preprocessing.transform_image(COFFEE_PHOTO)))[0]
    assert torch.allclose(actual, expected, atol=1e-5)
