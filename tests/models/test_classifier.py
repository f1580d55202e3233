"""A classifier's outputs, its validation, and `prepare_gradients`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.objectives.classification import Misclassification
from tests.support.classifiers import (
    COFFEE_PHOTO,
    BatchNormClassifier,
    FunctionModule,
    compute_color_logits,
    load_single_model,
    predict_logits,
)
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_OPTIONS, MeanColorClassifier

CHECK_IMAGES = 0.25 + 0.5 * torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def compute_input_gradient(classifier, images):
    inputs = images.clone().requires_grad_()
    return torch.autograd.grad(classifier.forward(inputs)[:, 0].sum(), inputs)[0]


def test_1001_outputs_get_imagenet_names_after_background_class():
    network = nn.Sequential(MeanColorClassifier(), nn.Linear(3, 1001))
    assert load_single_model(network, input_size=8).classes.find_index("toaster") == 860


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "no names"), (["red"], "only one class name"), (["red", "green"], "3 outputs but 2")],
)
def test_incorrect_class_name_count_is_rejected(toy_inputs, names, message):
    with pytest.raises(UserError, match=message):
        physpatch.evaluate(toy_inputs.photos, label="red", **TOY_OPTIONS | {"classes": names})


def test_softmax_output_is_converted_to_logits():
    photo = make_noisy_image((130, 126, 122))
    objective = Misclassification(label=0, target=1)
    expected = predict_logits(load_single_model(MeanColorClassifier()), photo)
    softmax_network = nn.Sequential(MeanColorClassifier(), nn.Softmax(1))
    actual = predict_logits(load_single_model(softmax_network), photo)
    assert objective.compute_margin(actual) == pytest.approx(
        objective.compute_margin(expected), abs=1e-3
    )


def test_saturated_tie_resolves_to_first_class(tmp_path):
    """Green has the higher logit, but both sigmoids are exactly 1, so `argmax` returns red."""
    make_noisy_image((200, 230, 0)).save(tmp_path / "a.png")
    model = FunctionModule(lambda images: (compute_color_logits(images) - 20).sigmoid())
    (result,) = physpatch.evaluate(tmp_path, label=1, model=model, input_size=16).shots
    assert result.verdicts[0].top[0].index == 0
    assert result.success


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (nn.Identity(), "one logit per class"),
        (nn.Sequential(MeanColorClassifier(), nn.Threshold(1e9, torch.nan)), "NaN"),
    ],
)
def test_invalid_network_output_is_rejected(network, message):
    with pytest.raises(UserError, match=message):
        predict_logits(load_single_model(network, input_size=8), COFFEE_PHOTO)


def test_evaluate_rejects_constant_output(toy_inputs):
    bias = torch.tensor([0, 0, 9])
    model = FunctionModule(lambda images: compute_color_logits(images / 255) + bias)
    with pytest.raises(UserError, match="predicts the same class for every input"):
        physpatch.evaluate(toy_inputs.photos, label=0, model=model)


def test_attack_rejects_chance_level_clean_accuracy(tmp_path):
    colors = np.tile(200 * np.eye(3, dtype=int), (30, 1))
    for index, color in enumerate(colors):
        class_directory = tmp_path / "images" / str(index // 30)
        class_directory.mkdir(parents=True, exist_ok=True)
        make_noisy_image(color, (16, 16), index).save(class_directory / f"{index}.png")
    options = {"model": FunctionModule(compute_color_logits), "input_size": 16}
    with pytest.raises(UserError, match="Only 30 of 90"):
        physpatch.attack("pgd", tmp_path / "images", out=tmp_path / "out", **options)


@pytest.mark.usefixtures("short_schedule")
def test_optimize_does_not_modify_user_module(optimize_toy, tmp_path):
    network = BatchNormClassifier().train()
    initial_state = copy.deepcopy(network.state_dict())
    optimize_toy(tmp_path, model=network, input_size=8, target=None, prior="none", max_seconds=0.2)
    assert network.training
    torch.testing.assert_close(network.state_dict(), initial_state, rtol=0, atol=0)
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())


def test_prepare_gradients_clamps_inputs_only_in_copy():
    """The gradient of a square root is infinite at zero, unless the input is clamped."""
    network = FunctionModule(lambda images: compute_color_logits(images.sqrt()))
    original = load_single_model(network, input_size=16)
    prepared = original.prepare_gradients(CHECK_IMAGES)
    black_image = torch.zeros(1, 3, 16, 16)
    assert compute_input_gradient(prepared, black_image).isfinite().all()
    with pytest.raises(UserError, match="NaN or infinity in its gradient"):
        compute_input_gradient(original, black_image)


def test_prepare_gradients_falls_back_to_float32_only_in_copy(monkeypatch):
    """The network's gradient is reversed under bfloat16 autocast."""

    def compute_logits(images):
        is_autocast = torch.is_autocast_enabled("cpu")
        return compute_color_logits(2 * images.detach() - images if is_autocast else images)

    monkeypatch.setattr("physpatch.models.network.get_fast_dtype", lambda _: torch.bfloat16)
    original = load_single_model(FunctionModule(compute_logits), input_size=16)
    prepared = original.prepare_gradients(CHECK_IMAGES)
    assert compute_input_gradient(prepared, CHECK_IMAGES).sum() > 0
    assert compute_input_gradient(original, CHECK_IMAGES).sum() < 0
