"""On a second device, models agree with the CPU and their gradient passes make no transfer."""

import pytest
import torch
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.device import run_in_batches, select_device
from physpatch.objectives.registry import create_task_objective
from physpatch.rng import preserve_rng_state
from tests.support.device_passes import (
    assert_device_matches_cpu,
    assert_outputs_match_cpu,
    compute_gradient,
)
from tests.support.exports import export_onnx
from tests.support.simulated_device import DEVICE
from tests.support.toy import TOY_OPTIONS, MeanColorClassifier

IMAGES = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def create_relu_classifier():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(900, 3))


@pytest.fixture(scope="module")
def onnx_classifier_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("classifier") / "classifier.onnx"
    return export_onnx(create_relu_classifier(), file, example=IMAGES[:1])


@pytest.fixture(scope="module")
def dynamic_classifier_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("classifier") / "dynamic.onnx"
    axes = {"images": {0: "batch", 2: "height", 3: "width"}}
    return export_onnx(ShapeArithmeticClassifier(), file, example=IMAGES[:1], dynamic_axes=axes)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="logits"),
        pytest.param({"multi_label": True}, id="multi-label"),
        pytest.param(
            {"model": nn.Sequential(create_relu_classifier(), nn.Softmax(1))}, id="softmax"
        ),
        pytest.param({"surrogate": MeanColorClassifier()}, id="surrogate"),
    ],
)
def test_classifier_matches_cpu_without_transfers(device_counts, options):
    defaults = TOY_OPTIONS | {"model": create_relu_classifier()}
    assert_device_matches_cpu(device_counts, defaults | options, IMAGES)


def test_cpu_images_give_cpu_outputs_on_a_device_model(device_counts):
    model = physpatch.load_model(**TOY_OPTIONS, device=DEVICE)
    for (logits,) in model.predict(IMAGES), model.forward(IMAGES):
        torch.testing.assert_close(logits, 200 * IMAGES.mean((2, 3)))


class SquareRootClassifier(nn.Module):
    """Its output is NaN for a negative pixel, and its gradient is infinite for a black one."""

    def forward(self, images):
        return 50 * images.sqrt().mean((2, 3))


@pytest.mark.parametrize("role", ["model", "surrogate"])
@pytest.mark.parametrize(("pixel", "message"), [(-1, "returned NaN"), (0, "in its gradient")])
def test_non_finite_pass_is_reported_once_after_later_passes(device_counts, role, pixel, message):
    model = physpatch.load_model(**TOY_OPTIONS | {role: SquareRootClassifier()}, device=DEVICE)
    objective = create_task_objective("classify", 0)
    images = (IMAGES + 0.1).to(DEVICE)
    for inputs in images, torch.full_like(images, pixel), images:
        compute_gradient(model, inputs, objective)
    with pytest.raises(UserError, match=message):
        model.predict(images)
    model.require_finite_passes()


def test_predict_halves_the_batch_when_out_of_memory():
    batch_sizes = []

    def limit_batch_size(_layer, inputs):
        batch_sizes.append(len(inputs[0]))
        if len(inputs[0]) > 3:
            raise torch.OutOfMemoryError

    network = MeanColorClassifier()
    network.register_forward_pre_hook(limit_batch_size)
    model = physpatch.load_model(**TOY_OPTIONS | {"model": network}, device="cpu")
    model.predict(IMAGES[:1])
    batch_sizes.clear()
    torch.testing.assert_close(model.predict(IMAGES[:7])[0], 200 * IMAGES[:7].mean((2, 3)))
    assert batch_sizes == [7, 3, 3, 1]


def test_run_in_batches_raises_if_one_item_is_out_of_memory():
    def run_batch(_batch):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        run_in_batches(run_batch, 5, 4)


def test_onnx_classifier_matches_cpu_without_transfers(device_counts, onnx_classifier_file):
    options = {"model": onnx_classifier_file, "normalize": "none"}
    assert_device_matches_cpu(device_counts, options, IMAGES)


class ShapeArithmeticClassifier(nn.Module):
    """Uses its input's width both as a slice bound and as a divisor, and reverses an axis."""

    def forward(self, images):
        width = images.shape[3]
        return 50 * images.flip(3)[..., 1 : width // 2 : 2].flatten(2).sum(2) / width


def test_onnx_shape_arithmetic_matches_cpu(device_counts, dynamic_classifier_file):
    options = {"model": dynamic_classifier_file, "normalize": "none", "input_size": 32}
    model = assert_outputs_match_cpu(options, IMAGES)
    (logits,) = model.forward(IMAGES, "precise")
    torch.testing.assert_close(logits, ShapeArithmeticClassifier()(IMAGES))


def test_simulated_device_is_never_the_default(device_counts):
    assert select_device("auto") == torch.device("cpu")
    rng_state = torch.get_rng_state()
    with preserve_rng_state(0):
        torch.rand(2, device=DEVICE)
    assert torch.equal(torch.get_rng_state(), rng_state)
