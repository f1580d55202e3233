"""The command line's errors for an invalid or unsupported model."""

import zipfile

import pytest
import torch

from tests.support.exports import SAMPLE_BATCH, export_network, make_small_classifier

EMPTY_MODEL_FILES = (
    "a.tflite",
    "a.keras",
    "a.mlmodel",
    "a.mlpackage/Manifest.json",
    "ir/a.xml",
    "ir/a.bin",
)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for filename in EMPTY_MODEL_FILES:
        (directory / filename).parent.mkdir(exist_ok=True)
        (directory / filename).touch()
    with zipfile.ZipFile(directory / "best.pt", "w") as archive:
        archive.writestr("best/data.pkl", b"cultralytics.nn.tasks\nDetectionModel\n.")
    network = make_small_classifier()
    onnx_file = export_network(network, SAMPLE_BATCH[:1], directory / "a.onnx")
    (directory / "truncated.onnx").write_bytes(onnx_file.read_bytes()[:999])
    torch.save(network.state_dict(), directory / "a.pth")
    torch.save(network, directory / "module.pth")
    return directory


@pytest.mark.parametrize(
    ("options", "export_command"),
    [
        (["--model", "a.tflite"], "tf2onnx.convert --tflite a.tflite --output a.onnx"),
        (["--model", "a.keras"], "format='onnx')\" a.keras a.onnx"),
        (["--model", "a.mlmodel"], "convert_coreml"),
        (["--model", "a.mlpackage"], "torch.onnx.export"),
        (["--model", "ir"], "openvino2onnx ir"),
        (["--model", "best.pt"], "yolo export model=best.pt format=onnx"),
        (["--model", "yolov8n", "--weights", "best.pt"], "yolo export model=best.pt format=onnx"),
    ],
)
def test_unsupported_format_error_includes_export_command(
    run_cli, toy_inputs, model_directory, monkeypatch, options, export_command
):
    monkeypatch.chdir(model_directory)
    result = run_cli("evaluate", toy_inputs.photos, "--label", 0, *options)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert export_command in line


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "a.onnx"], "Set --normalize"),
        (["--model", "a.onnx", "--normalize", "imgnet"], "--normalize imgnet"),
        (["--model", "a.onnx", "--normalize", "123 116 103 / 58 57 57"], "by 255"),
        (["--model", "truncated.onnx", "--normalize", "none"], "complete ONNX file"),
        (["--model", "a.pth"], "--weights"),
        (["--model", "resnet18", "--weights", "a.pth"], "does not fit resnet18"),
        (["--model", "resnet1", "--weights", "a.pth"], "has an architecture called 'resnet1'"),
        (["--model", "resnet18", "--weights", "module.pth"], "plain tensors"),
        (["--weights", "a.pth"], "architecture"),
    ],
)
def test_invalid_model_gives_two_line_error(
    run_cli, toy_inputs, model_directory, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(model_directory)
    result = run_cli(
        "optimize", toy_inputs.photos, "--art", toy_inputs.art, "--out", tmp_path / "run", *options
    )
    assert result.exit_code == 1
    assert len(result.stderr.splitlines()) <= 2
    assert message in result.stderr
