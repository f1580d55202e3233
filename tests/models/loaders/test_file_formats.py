"""A classifier has the same predictions and gradients in every supported file format."""

import pytest
import torch
from torch import nn
from torchvision.transforms.functional import normalize

import physpatch
from physpatch.imaging.conversion import to_batch
from physpatch.optim import compute_gradient
from tests.support.classifiers import FunctionModule, load_single_model
from tests.support.exports import SAMPLE_BATCH, SAMPLE_PHOTOS, export_network, make_small_classifier

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
GRAYSCALE_BATCH = to_batch(photo.convert("L") for photo in SAMPLE_PHOTOS)


class KerasStyleClassifier(nn.Module):
    """Takes channels-last BGR uint8 images, and returns probabilities."""

    def __init__(self):
        super().__init__()
        self.network = make_small_classifier()

    def forward(self, images):
        rgb = images.float().permute(0, 3, 1, 2)[:, [2, 1, 0]] / 255
        return self.network((rgb - IMAGENET_MEAN) / IMAGENET_STD).softmax(1)


def run_pgd(output_directory, **options):
    """Return each image's clean class and attack success, and the notes of the result."""
    result = physpatch.attack("pgd", SAMPLE_PHOTOS, eps="2/255", out=output_directory, **options)
    outcomes = [
        (image.clean.index, image.outputs["adversarial"].success) for image in result.images
    ]
    return outcomes, result.notes


def compute_logit_gradient(model, gradient_mode):
    gradient = compute_gradient(
        lambda images: model.forward(images, gradient_mode)[0, 0], SAMPLE_BATCH[:1]
    )
    return gradient.flatten()


@pytest.fixture(scope="module")
def module_pgd_result(tmp_path_factory):
    outcomes, notes = run_pgd(
        tmp_path_factory.mktemp("module"),
        model=make_small_classifier(),
        normalize="imagenet",
        input_size="24x32",
    )
    # The comparison is sensitive only if the attack succeeds on some images and fails on others.
    assert {success for _, success in outcomes} == {True, False}
    return outcomes, notes


@pytest.mark.parametrize("filename", ["a.onnx", "dynamo.onnx", "a.pt2", "a.pt"])
@pytest.mark.parametrize("is_keras_style", [False, True])
def test_file_matches_module_predictions_and_attack_outcomes(
    tmp_path, module_pgd_result, filename, is_keras_style
):
    if is_keras_style:
        example = torch.zeros(3, 24, 32, 3, dtype=torch.uint8)
        file = export_network(KerasStyleClassifier(), example, tmp_path / filename)
        model = physpatch.load_model(file, bgr=True, device="cpu")
    else:
        file = export_network(make_small_classifier(), SAMPLE_BATCH[:1], tmp_path / filename)
        model = physpatch.load_model(file, normalize="imagenet", device="cpu")
    expected = make_small_classifier()(normalize(SAMPLE_BATCH, IMAGENET_MEAN, IMAGENET_STD))
    (logits,) = model.predict(SAMPLE_BATCH)
    assert torch.allclose(logits.softmax(1), expected.softmax(1), atol=1e-4)
    assert run_pgd(tmp_path / "out", model=model) == module_pgd_result


@pytest.mark.parametrize("filename", ["a.onnx", "a.pt2", "a.pt"])
def test_file_matches_module_smooth_relu_gradient(tmp_path, filename):
    options = {"normalize": "imagenet", "input_size": "24x32"}
    file = export_network(make_small_classifier(), SAMPLE_BATCH[:1], tmp_path / filename)
    module_model = load_single_model(make_small_classifier(), **options)
    actual = compute_logit_gradient(load_single_model(file, **options), "smooth")
    smooth_gradient = compute_logit_gradient(module_model, "smooth")
    precise_gradient = compute_logit_gradient(module_model, "precise")
    assert torch.cosine_similarity(actual, smooth_gradient, 0) > 0.999
    assert torch.cosine_similarity(actual, precise_gradient, 0) < 0.99


@pytest.mark.parametrize("is_exported", [False, True])
def test_grayscale_model_receives_luma(tmp_path, is_exported):
    source = make_small_classifier(1)
    if is_exported:
        source = export_network(source, SAMPLE_BATCH[:1, :1], tmp_path / "a.onnx")
    model = load_single_model(source, normalize="0.5 / 0.5", input_size=(24, 32))
    expected = make_small_classifier(1)(GRAYSCALE_BATCH * 2 - 1)
    assert torch.allclose(model.predict(SAMPLE_BATCH), expected, atol=0.01)


@pytest.mark.parametrize("filename", ["a.onnx", "a.pt2"])
def test_input_without_channel_axis_receives_luma(tmp_path, filename):
    network = make_small_classifier(1)
    unsqueezing_network = nn.Sequential(FunctionModule(lambda images: images[:, None]), network)
    file = export_network(unsqueezing_network, SAMPLE_BATCH[:1, 0], tmp_path / filename)
    model = load_single_model(file, normalize="none")
    assert torch.allclose(model.predict(SAMPLE_BATCH), network(GRAYSCALE_BATCH), atol=0.01)

    module_model = load_single_model(network, normalize="none", input_size="24x32")
    actual = compute_logit_gradient(model.prepare_gradients(SAMPLE_BATCH), "precise")
    expected = compute_logit_gradient(module_model.prepare_gradients(SAMPLE_BATCH), "precise")
    assert torch.cosine_similarity(actual, expected, 0) > 0.99
