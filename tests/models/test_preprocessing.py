"""The preprocessing is configurable, is stored with a run, and is always reported."""

import json

import pytest
import timm
import torch
from PIL import Image, ImageColor
from safetensors.torch import save_file
from torchvision import transforms

import physpatch
from tests.support.classifiers import COFFEE_PHOTO, load_single_model, predict_logits
from tests.support.exports import export_onnx
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_MODEL

IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_STD = 0.229, 0.224, 0.225
LOG_PREFIX = "Model toy.py:load_model: "


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=5).eval()
    network.fc.weight.data *= 300  # This makes the logits sensitive to the resize.
    return network


@pytest.fixture(scope="module", params=["ckpt", "safetensors", "onnx"])
def model_file_options(request, network, tmp_path_factory):
    """The options that load `network` from each file format."""
    file = tmp_path_factory.mktemp("model") / f"model.{request.param}"
    if request.param == "onnx":
        model = export_onnx(network, file, example=torch.zeros(1, 3, 112, 112))
        return {"model": model, "normalize": "imagenet"}
    if request.param == "ckpt":
        torch.save({"state_dict": network.state_dict()}, file)
    else:
        save_file(network.state_dict(), file)
    return {"model": "test_resnet", "weights": file, "input_size": 112, "normalize": "imagenet"}


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_configured_preprocessing_matches_torchvision(network, model_file_options, interpolation):
    pipeline = transforms.Compose(
        [
            transforms.Resize(128, transforms.InterpolationMode(interpolation)),
            transforms.CenterCrop(112),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    expected = network(pipeline(COFFEE_PHOTO)[None])
    configured_model = load_single_model(
        **model_file_options, crop_pct=0.875, interpolation=interpolation
    )
    default_model = load_single_model(**model_file_options)
    assert (predict_logits(configured_model, COFFEE_PHOTO) - expected).abs().max() < 1e-3
    assert (predict_logits(default_model, COFFEE_PHOTO) - expected).abs().max() > 1e-2


@pytest.mark.parametrize(("resize", "left_color"), [("crop", "white"), ("stretch", "red")])
def test_crop_removes_left_edge_and_stretch_preserves_it(resize, left_color):
    photo = Image.new("RGB", (200, 100), "white")
    photo.paste("red", (0, 0, 40, 100))
    preprocessing = load_single_model(TOY_MODEL, input_size=32, resize=resize).preprocessing
    image = preprocessing.transform_image(photo)
    assert image.getpixel((1, 16)) == ImageColor.getrgb(left_color)
    assert image.getpixel((16, 1)) == ImageColor.getrgb("white")


def test_pad_mode_preserves_whole_photo():
    preprocessing = load_single_model(TOY_MODEL, input_size=32, resize="pad").preprocessing
    image = preprocessing.transform_image(Image.new("RGB", (200, 100), "red"))
    assert image.getbbox() == (0, 8, 32, 24)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {},
            "resize short side to 256 (bilinear), centre crop 224x224, "
            "RGB with mean 0.485 0.456 0.406 and std 0.229 0.224 0.225",
        ),
        (
            {"model": TOY_MODEL, "input_size": "24x32", "resize": "stretch", "normalize": "0-255"},
            "stretch to 24x32 (bilinear), RGB in [0, 255]",
        ),
        (
            {"model": TOY_MODEL, "resize": "pad", "bgr": True, "interpolation": "bicubic"},
            "fit and pad to 224x224 (bicubic), BGR in [0, 1]",
        ),
    ],
)
def test_identity_describes_complete_preprocessing(options, expected):
    assert physpatch.load_model(**options).identities[0].preprocessing == expected


@pytest.mark.usefixtures("minimal_schedule")
def test_run_stores_and_reports_preprocessing(optimize_toy, run_cli, tmp_path):
    options = {"crop_pct": 0.8, "interpolation": "bicubic", "method": "advpatch"}
    run = optimize_toy(tmp_path / "run", max_seconds=0.1, **options)
    stored = "resize short side to 40 (bicubic), centre crop 32x32, RGB in [0, 1]"
    assert stored in run.report.read_text()

    photo_file = tmp_path / "photo.png"
    make_noisy_image((0, 200, 0)).save(photo_file)
    arguments = "evaluate", photo_file, "--run", run.folder, "--model", TOY_MODEL, "--json"
    result = run_cli(*arguments, "--out", tmp_path / "evaluation")
    assert result.stderr == f"{LOG_PREFIX}{stored}.\n"
    assert stored in (tmp_path / "evaluation/report.html").read_text()
    assert json.loads(result.stdout)["simulated"]

    result = run_cli(*arguments, "--crop-pct", 1, "--interpolation", "bilinear")
    overridden = "resize short side to 32 (bilinear), centre crop 32x32, RGB in [0, 1]"
    assert result.stderr == f"{LOG_PREFIX}{overridden}.\n"
    assert json.loads(result.stdout)["simulated"] is None


@pytest.mark.parametrize("command", [["capture"], ["attack", "pgd"]])
def test_command_logs_preprocessing_once(run_cli, toy_inputs, tmp_path, command):
    options = "--model", TOY_MODEL, "--input-size", 32, "--out", tmp_path / "out"
    result = run_cli(*command, toy_inputs.photos, *options)
    assert result.exit_code == 0
    assert result.stderr.count(f"{LOG_PREFIX}resize short side to 32") == 1
