"""A model in the Hugging Face cache loads without any network request."""

import socket

import huggingface_hub
import pytest
import timm
import torch
import transformers
from diffusers import DDPMPipeline, DDPMScheduler

import physpatch
from physpatch.diffusion.prior import load_prior
from physpatch.io.hub import load_timm_network
from physpatch.models.features import load_feature_extractor
from tests.support.networks import make_tiny_unet

CPU = torch.device("cpu")
REVISION = "0" * 40


@pytest.fixture
def create_snapshot(tmp_path, monkeypatch):
    """A function that adds a repository to an empty cache. Any request fails the test."""
    requests = []

    def reject_request(*arguments, **_options):
        # The request is also recorded, because a library may suppress the exception.
        requests.append(arguments)
        raise AssertionError(f"Unexpected network request: {arguments}")

    def create_snapshot_directory(repository):
        directory = tmp_path / f"models--{repository.replace('/', '--')}"
        (directory / "snapshots" / REVISION).mkdir(parents=True)
        (directory / "refs").mkdir()
        (directory / "refs/main").write_text(REVISION)
        return directory / "snapshots" / REVISION

    # A pooled connection would bypass both `getaddrinfo` and `connect`.
    huggingface_hub.close_session()
    monkeypatch.setattr(socket, "getaddrinfo", reject_request)
    monkeypatch.setattr(socket.socket, "connect", reject_request)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    yield create_snapshot_directory
    assert not requests


def save_timm_network(snapshot, use_safetensors=True):
    network = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(network, snapshot, safe_serialization=use_safetensors)
    return network


@pytest.mark.parametrize("use_safetensors", [True, False])
@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "timm/test_resnet.r160_in1k"])
def test_timm_model_loads_from_cache(create_snapshot, name, use_safetensors):
    network = save_timm_network(create_snapshot("timm/test_resnet.r160_in1k"), use_safetensors)
    images = torch.rand(1, 3, 160, 160)
    (logits,) = physpatch.load_model(name, normalize="none").predict(images)
    torch.testing.assert_close(logits, network(images), atol=1e-4, rtol=0)


def test_timm_model_with_custom_filename_loads_from_cache(create_snapshot, monkeypatch):
    config = timm.models.get_pretrained_cfg("test_resnet.r160_in1k")
    monkeypatch.setattr(config, "hf_hub_id", "owner/renamed")
    monkeypatch.setattr(config, "hf_hub_filename", "weights.pth")
    monkeypatch.setattr(timm.models, "get_pretrained_cfg", lambda _: config)
    network = timm.create_model("test_resnet")
    torch.save(network.state_dict(), create_snapshot("owner/renamed") / "weights.pth")
    assert torch.equal(load_timm_network("test_resnet.r160_in1k").fc.weight, network.fc.weight)


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "hf-hub:timm/test_resnet.r160_in1k"])
def test_feature_extractor_loads_from_cache(create_snapshot, name):
    network = save_timm_network(create_snapshot("timm/test_resnet.r160_in1k"))
    images = torch.rand(1, 3, 32, 32)
    mean = torch.tensor(network.pretrained_cfg["mean"]).view(3, 1, 1)
    std = torch.tensor(network.pretrained_cfg["std"]).view(3, 1, 1)
    expected = network.conv1[0]((images - mean) / std)
    torch.testing.assert_close(load_feature_extractor(name, CPU)(images)[0], expected)


@pytest.mark.parametrize("use_safetensors", [True, False])
def test_transformers_model_loads_from_cache(create_snapshot, use_safetensors):
    snapshot = create_snapshot("owner/classifier")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained(snapshot)
    if not use_safetensors:
        (snapshot / "model.safetensors").unlink()
        torch.save(network.state_dict(), snapshot / "pytorch_model.bin")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(snapshot)
    images = torch.rand(1, 3, 32, 32)
    (logits,) = physpatch.load_model("owner/classifier").predict(images)
    torch.testing.assert_close(logits, network(2 * images - 1).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("has_flat_layout", [False, True])
def test_prior_loads_from_cache(create_snapshot, has_flat_layout):
    snapshot = create_snapshot("owner/prior")
    scheduler = DDPMScheduler(beta_end=0.01)
    DDPMPipeline(make_tiny_unet(), scheduler).save_pretrained(snapshot)
    if has_flat_layout:
        for file in list(snapshot.glob("*/*")):
            file.rename(snapshot / file.name)
    assert torch.equal(load_prior("owner/prior", CPU).alphas_cumprod, scheduler.alphas_cumprod)
