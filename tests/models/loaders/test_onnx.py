"""ONNX classifiers: quantised and float16 graphs, output activations and metadata."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.optim import compute_gradient
from tests.support.classifiers import FunctionModule, load_single_model
from tests.support.exports import (
    SAMPLE_BATCH,
    SAMPLE_PHOTOS,
    CalibrationReader,
    export_onnx,
    make_small_classifier,
)

EXAMPLE = SAMPLE_BATCH[:1]


class Float16Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = make_small_classifier().half()

    def forward(self, images):
        return self.network(images.half()).float()


def export_classifier(network, directory, example=EXAMPLE, **options):
    return export_onnx(network, directory / "a.onnx", example=example, **options)


def assert_gradient_matches(file, network):
    model = load_single_model(file, normalize="none").prepare_gradients(SAMPLE_BATCH)
    actual = compute_gradient(lambda images: model.forward(images, "precise")[0, 0], EXAMPLE)
    expected = compute_gradient(lambda images: network(images)[0, 0], EXAMPLE)
    assert torch.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.99


def test_logits_in_unit_interval_are_not_treated_as_sigmoids(tmp_path):
    # These logits lie in [0, 1] for any unsaturated colour, but not for a saturated one.
    network = nn.Sequential(FunctionModule(lambda images: 1.2 * images.mean((2, 3)) - 0.05))
    model = load_single_model(export_classifier(network, tmp_path), normalize="none")
    images = torch.tensor([0.9, 1, 0]).view(1, 3, 1, 1).expand_as(EXAMPLE)
    assert model.predict(images)[0].tolist() == pytest.approx([1.03, 1.15, -0.05], abs=1e-4)


@pytest.mark.parametrize("quantization_format", ["QDQ", "QOperator"])
def test_static_int8_graph_matches_runtime_and_can_be_attacked(tmp_path, quantization_format):
    int8_file = tmp_path / "int8.onnx"
    quantization.quantize_static(
        export_classifier(make_small_classifier(), tmp_path),
        int8_file,
        CalibrationReader(SAMPLE_BATCH),
        quantization.QuantFormat[quantization_format],
        per_channel=True,
    )
    (expected,) = onnxruntime.InferenceSession(int8_file).run(None, {"images": EXAMPLE.numpy()})
    model = physpatch.load_model(int8_file, normalize="none", device="cpu")
    (logits,) = model.predict(EXAMPLE)
    assert np.allclose(logits, expected, atol=2e-4)
    result = physpatch.attack("pgd", SAMPLE_PHOTOS, model=model, eps="40/255", out=tmp_path / "out")
    assert result.success_rate == 1
    assert "lower bound" in result.notes[0]


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_int8_graph_has_float_gradient(tmp_path, per_channel):
    file = export_classifier(make_small_classifier(), tmp_path)
    weight_type = quantization.QuantType.QUInt8
    quantization.quantize_dynamic(file, file, per_channel=per_channel, weight_type=weight_type)
    assert {"ConvInteger", "MatMulInteger"} <= {node.op_type for node in onnx.load(file).graph.node}
    assert_gradient_matches(file, make_small_classifier())


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.float16])
def test_float16_graph_has_float32_gradient(tmp_path, input_dtype):
    file = export_classifier(Float16Classifier(), tmp_path, EXAMPLE.to(input_dtype))
    assert_gradient_matches(file, make_small_classifier())


def test_float_graph_with_saturated_sigmoids_is_not_a_lower_bound(tmp_path):
    head = FunctionModule(lambda logits: (20 * logits + torch.tensor([0, 1, -16, -17])).sigmoid())
    file = export_classifier(nn.Sequential(make_small_classifier(), head), tmp_path)
    model = load_single_model(file, normalize="none", multi_label=True)
    assert model.prepare_gradients(SAMPLE_BATCH).gradient_source is None


def test_batch_normalization_is_accepted_only_in_evaluation_mode(tmp_path):
    network = nn.Sequential(nn.BatchNorm2d(3), make_small_classifier()).eval()
    file = export_classifier(network, tmp_path, opset_version=17)
    model = onnx.load(file)
    (node,) = [node for node in model.graph.node if node.op_type == "BatchNormalization"]
    (attribute,) = [attribute for attribute in node.attribute if attribute.name == "training_mode"]
    assert_gradient_matches(file, network)

    attribute.i = 1
    node.output.extend(["running_mean", "running_variance"])
    onnx.save(model, file)
    with pytest.raises(UserError, match="training_mode=1"):
        load_single_model(file, normalize="none")


@pytest.mark.parametrize(
    "metadata",
    [
        {"names": "{0: 'cat', 1: 'owl', 2: 'dog', 3: 'ant'}"},
        {"class_names": '["cat", "owl", "dog", "ant"]'},
        {"id2label": '{"3": "ant", "0": "cat", "1": "owl", "2": "dog"}'},
    ],
)
def test_class_names_come_from_metadata_unless_overridden(tmp_path, metadata):
    file = export_classifier(make_small_classifier(), tmp_path, metadata=metadata)
    model = load_single_model(file, normalize="none")
    assert model.classes.descriptions == ("cat", "owl", "dog", "ant")
    model = load_single_model(file, normalize="none", classes=["a", "b", "c", "d"])
    assert model.classes.descriptions == ("a", "b", "c", "d")


def test_missing_dependency_error_names_the_onnx_extra(tmp_path, monkeypatch):
    (tmp_path / "a.onnx").touch()
    monkeypatch.setitem(sys.modules, "onnx2pytorch", None)
    with pytest.raises(UserError, match=r"\.\[onnx\]"):
        load_single_model(tmp_path / "a.onnx")
