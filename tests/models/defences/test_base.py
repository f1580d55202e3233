"""Attacks adapt to a defence, and a defended model is deterministic."""

import pytest
import torch
from torch import nn

import physpatch
from physpatch import UserError
from tests.support.toy import TOY_MODEL, TOY_OPTIONS


class ChannelSwap(nn.Module):
    """Swaps green and blue, so a patch that is optimised without it causes the wrong class."""

    def forward(self, images):
        return images[:, [0, 2, 1]]


class BitDepthReduction(nn.Module):
    def forward(self, images):
        return (images * 64).round() / 64


class NumpyClip(nn.Module):
    def forward(self, images):
        return torch.from_numpy(images.cpu().numpy().clip(0.1, 0.9))


class GaussianNoise(nn.Module):
    def forward(self, images):
        return images + 0.02 * torch.randn_like(images)


@pytest.fixture(scope="module")
def defended_run(optimize_toy, tmp_path_factory, short_schedule):
    return optimize_toy(tmp_path_factory.mktemp("run"), defence=ChannelSwap(), prior="none")


def test_adaptive_patch_defeats_defence_that_stops_non_adaptive_patch(defended_run):
    controls = defended_run.controls
    assert defended_run.success_rate > 0.8
    assert controls.previous.success_rate < 0.3
    assert controls.accuracy.n == controls.undefended_accuracy.n > 0


def test_report_compares_defended_and_undefended_results(defended_run):
    report = defended_run.report.read_text()
    assert "behind ChannelSwap" in report
    assert "Patch optimised without the defence" in report
    assert "Accuracy on unpatched views" in report


def test_score_requires_custom_defence_to_be_specified_again(defended_run):
    with pytest.raises(UserError, match="Pass defence as you did to optimize"):
        physpatch.score(defended_run, model=TOY_MODEL)
    assert physpatch.score(defended_run, model=TOY_MODEL, defence=ChannelSwap()).is_own_model


def test_score_with_defence_none_uses_undefended_model(defended_run):
    result = physpatch.score(defended_run, model=TOY_MODEL, defence="none")
    assert not result.is_own_model
    assert result.success_rate < 0.3


@pytest.mark.parametrize(
    ("defence", "uses_bpda"),
    [
        ("jpeg", True),
        ("lgs", False),
        (BitDepthReduction(), True),
        (NumpyClip(), True),
        (GaussianNoise(), False),
    ],
    ids=str,
)
def test_pgd_succeeds_through_defence(toy_inputs, tmp_path, defence, uses_bpda):
    options = TOY_OPTIONS | {"defence": defence, "label": "red"}
    result = physpatch.attack("pgd", toy_inputs.photos, out=tmp_path, **options)
    assert (result.n, result.success_rate) == (3, 1)
    assert any("BPDA" in note for note in result.notes) == uses_bpda


def test_random_defence_is_deterministic_and_preserves_global_rng_state():
    model = physpatch.load_model(**TOY_OPTIONS, defence=GaussianNoise())
    images = torch.rand(2, 3, 32, 32)
    (logits,) = model.predict(images)
    rng_state = torch.get_rng_state()
    assert torch.equal(logits[1:], model.predict(images[1:])[0])
    assert torch.equal(rng_state, torch.get_rng_state())


def test_unknown_defence_name_is_rejected():
    with pytest.raises(UserError, match="Choose from none, jpeg, lgs, sdedit"):
        physpatch.load_model(**TOY_OPTIONS, defence="blur")


def test_defence_that_changes_image_shape_is_rejected(toy_inputs):
    with pytest.raises(UserError, match="images of that shape"):
        physpatch.evaluate(toy_inputs.photos, label="red", defence=nn.AvgPool2d(2), **TOY_OPTIONS)
