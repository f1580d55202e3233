"""A loaded model is the one that was named, at the requested size and precision."""

from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torch import nn

from physpatch import UserError
from tests.support.classifiers import COFFEE_PHOTO, load_single_model, predict_logits


def test_crop_mode_uses_full_center_square_despite_default_crop_pct():
    photo = Image.new("RGB", (300, 224), "red")
    photo.paste("white", (40, 2, 260, 222))
    preprocessing = load_single_model("resnet50.tv_in1k", resize="crop").preprocessing
    assert preprocessing.transform_image(photo) == photo.crop((38, 0, 262, 224))


@pytest.mark.parametrize(("name", "options"), [("test_resnet", {}), ("test_vit", {"img_size": 96})])
def test_timm_model_uses_requested_input_size_and_saved_class_names(tmp_path, name, options):
    config = {"label_names": {0: "good", 1: "faulty"}}
    network = timm.create_model(name, num_classes=2)
    timm.models._hub.save_for_hf(network, tmp_path, config, None, True)
    reference = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, **options).eval()
    data_config = timm.data.resolve_data_config({"input_size": (3, 96, 96)}, model=reference)
    expected = reference(timm.data.create_transform(**data_config)(COFFEE_PHOTO)[None])

    model = load_single_model(tmp_path, input_size=96)
    assert torch.allclose(predict_logits(model, COFFEE_PHOTO), expected, atol=1e-4)
    assert model.classes.descriptions == ("good", "faulty")


def test_clip_encoder_is_rejected():
    with pytest.raises(UserError, match="no trained classifier"):
        load_single_model("vit_base_patch32_clip_224.openai")


@pytest.mark.parametrize("name", ["models/net.h5", "models/missing", "./deleted", "/no/such"])
def test_local_path_is_not_requested_from_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("The hub was queried.")
    )
    Path("models").mkdir()
    Path("models/net.h5").touch()
    with pytest.raises(UserError, match=r"is not ONNX|does not exist"):
        load_single_model(name)


def test_predict_disables_tf32_and_restores_setting():
    backend = torch.backends.cudnn.conv
    original_precision = backend.fp32_precision
    precisions = set()
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network.register_forward_hook(lambda *_: precisions.add(backend.fp32_precision))
    predict_logits(load_single_model(network, input_size=8), COFFEE_PHOTO)
    assert precisions == {"ieee"}
    assert backend.fp32_precision == original_precision
