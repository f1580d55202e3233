"""A loaded checkpoint has the predictions of the network that saved it."""

import argparse
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torchvision.transforms.functional import normalize, rgb_to_grayscale

import physpatch
from physpatch import UserError
from tests.support.classifiers import COFFEE_PHOTO, load_single_model, predict_logits
from tests.support.plots import disable_run_plots

IMAGES = torch.rand(2, 3, 80, 80, generator=torch.Generator().manual_seed(0))
NORMALIZED_IMAGES = normalize(IMAGES, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
DEFAULT_OPTIONS = {"input_size": 80, "normalize": "imagenet"}


class PickledCall:
    """Calls `function(*arguments)` when an unrestricted unpickler loads it."""

    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


def build_network(name="test_resnet", seed=0, num_classes=3, **options):
    torch.manual_seed(seed)
    return timm.create_model(name, num_classes=num_classes, **options).eval().requires_grad_(False)


def add_prefix(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


def save_checkpoint(content, directory, **options):
    torch.save(content, directory / "best.ckpt", **options)
    return directory / "best.ckpt"


def load_weights(file, name="test_resnet", **options):
    return load_single_model(name, weights=file, **DEFAULT_OPTIONS | options)


def assert_same_logits(model, expected):
    torch.testing.assert_close(model.predict(IMAGES), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("suffix", ["pth", "safetensors", "ckpt"])
def test_class_count_comes_from_the_weights(tmp_path, suffix):
    network = build_network(num_classes=5)
    file = tmp_path / f"a.{suffix}"
    if suffix == "safetensors":
        save_file(network.state_dict(), file)
    elif suffix == "ckpt":
        torch.save({"state_dict": add_prefix("model.module.", network), "epoch": 3}, file)
    else:
        torch.save(network.state_dict(), file)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    logits = predict_logits(load_single_model("test_resnet", weights=file), COFFEE_PHOTO)
    assert torch.allclose(logits, network(transform(COFFEE_PHOTO)[None]), atol=1e-4)


def test_torchvision_architecture_is_used_if_timm_keys_do_not_match(tmp_path):
    network = torchvision.models.efficientnet_b0(num_classes=2)
    file = save_checkpoint(network.state_dict(), tmp_path)
    model = load_single_model("efficientnet_b0", weights=file)
    assert len(model.classes) == 2
    assert model.preprocessing.resize_size == (256, 256)


@pytest.mark.parametrize(
    ("layout", "ema_key"),
    [("timm", "state_dict_ema"), ("torchvision", "model_ema"), ("lightning", "model_ema")],
)
def test_ema_weights_are_loaded_and_named(tmp_path, caplog, layout, ema_key):
    network = build_network()
    ema_network = build_network(seed=1)
    layouts = {
        "timm": {"state_dict": network.state_dict(), "state_dict_ema": ema_network.state_dict()},
        "torchvision": {
            "model": network.state_dict(),
            "model_ema": torch.optim.swa_utils.AveragedModel(ema_network).state_dict(),
        },
        "lightning": {
            "state_dict": add_prefix("model.", network)
            | add_prefix("model_ema.module.", ema_network)
        },
    }
    with caplog.at_level(logging.INFO, "physpatch"):
        model = load_weights(save_checkpoint(layouts[layout], tmp_path))
    assert_same_logits(model, ema_network(NORMALIZED_IMAGES))
    assert model.name == f"test_resnet (best.ckpt, {ema_key})"
    assert ema_key in caplog.text


@pytest.mark.parametrize("ema_entry", [None, {}])
def test_empty_ema_entry_is_skipped(tmp_path, caplog, ema_entry):
    network = build_network()
    file = save_checkpoint({"model": network.state_dict(), "model_ema": ema_entry}, tmp_path)
    with caplog.at_level(logging.INFO, "physpatch"):
        model = load_weights(file)
    assert_same_logits(model, network(NORMALIZED_IMAGES))
    assert model.name == "test_resnet (best.ckpt)"
    assert "'model' in best.ckpt" in caplog.text


@pytest.mark.usefixtures("minimal_schedule")
def test_adding_ema_weights_changes_the_model_identity_of_a_run(toy_inputs, tmp_path, monkeypatch):
    disable_run_plots(monkeypatch)
    network = build_network()
    ema_network = build_network(seed=1)
    # A random network's logits must be amplified, or they would not depend on the input.
    for head in (network.fc, ema_network.fc):
        head.weight *= 100
        head.bias.zero_()
    content = {"state_dict": network.state_dict()}
    run = physpatch.optimize(
        toy_inputs.photos,
        art=toy_inputs.art,
        model="test_resnet",
        weights=save_checkpoint(content, tmp_path),
        input_size=32,
        method="advpatch",
        max_seconds=0.1,
        out=tmp_path / "run",
    )
    assert physpatch.score(run).is_own_model

    save_checkpoint(content | {"state_dict_ema": ema_network.state_dict()}, tmp_path)
    assert not physpatch.score(run).is_own_model


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "mobilenetv3_small_050"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_safetensors_input_channels_come_from_the_stem(tmp_path, name, channel_count):
    network = build_network(name, in_chans=channel_count)
    file = tmp_path / "model.safetensors"
    save_file(network.state_dict(), file)
    images = IMAGES if channel_count == 3 else rgb_to_grayscale(IMAGES)
    assert_same_logits(load_weights(file, name, normalize="none"), network(images))


@pytest.mark.parametrize("prefix", ["", "model."])
def test_loss_tensors_are_ignored(tmp_path, prefix):
    network = build_network()
    loss_tensors = {"criterion.weight": torch.ones(3), "loss_fn.pos_weight": torch.ones(3)}
    file = save_checkpoint({"state_dict": loss_tensors | add_prefix(prefix, network)}, tmp_path)
    assert_same_logits(load_weights(file), network(NORMALIZED_IMAGES))


def test_unexpected_layer_is_rejected(tmp_path):
    state_dict = add_prefix("backbone.", build_network()) | {"head.weight": torch.ones(2, 3)}
    with pytest.raises(UserError, match=r"unexpected key head\.weight"):
        load_weights(save_checkpoint(state_dict, tmp_path))


def test_two_copies_of_the_network_are_rejected(tmp_path):
    state_dict = add_prefix("student.", build_network()) | add_prefix("teacher.", build_network())
    with pytest.raises(UserError, match=r"twice, under 'student\.' and 'teacher\.'"):
        load_weights(save_checkpoint(state_dict, tmp_path))


@pytest.mark.parametrize("is_zip", [True, False])
def test_checkpoint_with_numpy_scalars_loads(tmp_path, is_zip):
    network = build_network()
    content = {
        "state_dict": network.state_dict(),
        "args": argparse.Namespace(lr=0.1),
        "best_accuracy": np.float64(0.9),
        "epoch": np.int64(3),
    }
    if is_zip:
        content |= {"confusion_matrix": np.eye(3), "data_directory": Path("data")}
    file = save_checkpoint(content, tmp_path, _use_new_zipfile_serialization=is_zip)
    assert_same_logits(load_weights(file), network(NORMALIZED_IMAGES))


def test_pickled_functions_are_not_called(tmp_path):
    network = build_network()
    content = {
        "state_dict": network.state_dict(),
        "hook": PickledCall(os.makedirs, str(tmp_path / "created")),
    }
    with pytest.raises(UserError, match="plain tensors"):
        load_weights(save_checkpoint(content, tmp_path))
    content["hook"] = PickledCall(np.save, str(tmp_path / "created.npy"), 1)
    assert_same_logits(load_weights(save_checkpoint(content, tmp_path)), network(NORMALIZED_IMAGES))
    assert list(tmp_path.glob("created*")) == []


@pytest.mark.parametrize("name", ["inception_v3", "googlenet"])
def test_inception_family_applies_transform_input(tmp_path, name):
    torch.manual_seed(0)
    network = torchvision.models.get_model(
        name, transform_input=True, aux_logits=True, init_weights=False
    )
    # Only `fc` is replaced, as in fine-tuning, so the auxiliary heads keep 1,000 classes.
    network.fc = torch.nn.Linear(network.fc.in_features, 3)
    network.eval().requires_grad_(False)
    # With the default initialisation, the activations vanish and the output ignores the input.
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_uniform_(layer.weight)
    expected = network(NORMALIZED_IMAGES)
    network.transform_input = False
    assert (network(NORMALIZED_IMAGES) - expected).abs().max() > 0.01

    full_weights = network.state_dict()
    weights_without_auxiliary_heads = {
        key: value for key, value in full_weights.items() if not key.lower().startswith("aux")
    }
    assert len(weights_without_auxiliary_heads) < len(full_weights)
    for weights in (full_weights, weights_without_auxiliary_heads):
        file = tmp_path / "model.safetensors"
        save_file(weights, file)
        for statistics in (None, "imagenet"):
            # This skips the probing and acceleration of `predict`, which take seconds here.
            spec = load_weights(file, name, normalize=statistics).spec
            with torch.no_grad():
                actual = spec.build_network().eval()(IMAGES)
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_loading_weights_preserves_the_global_random_state(tmp_path):
    file = save_checkpoint(build_network().state_dict(), tmp_path)
    rng_state = torch.get_rng_state()
    load_weights(file)
    assert torch.equal(torch.get_rng_state(), rng_state)
