"""`score`: a saved patch against other models and on other photos."""

import pytest
import torch
from torch import nn

import physpatch
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_MODEL, TOY_OPTIONS


def make_red_biased_classifier():
    """Return the toy classifier with 40 added to its red logit."""
    head = nn.Conv2d(3, 3, 1)
    head.weight.data = 200 * torch.eye(3)[..., None, None]
    head.bias.data = torch.tensor([40.0, 0, 0])
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), head)


@pytest.fixture(scope="module")
def original_score(toy_run):
    return physpatch.score(toy_run, model=TOY_MODEL)


def test_original_model_reproduces_success_rate(toy_run, original_score):
    assert original_score.is_own_model
    assert original_score.success_rate == pytest.approx(toy_run.success_rate, abs=0.04)
    assert original_score.any_wrong.success_rate >= original_score.success_rate


def test_patch_is_scored_on_new_photos(toy_run):
    saturated_photo = make_noisy_image((200, 90, 90))
    assert physpatch.score(toy_run, model=TOY_MODEL, on=[saturated_photo]).success_rate == 0


def test_ensemble_is_scored_per_model_with_adaptive_attack_warning(
    toy_run, original_score, tmp_path
):
    options = TOY_OPTIONS | {"model": [TOY_MODEL, make_red_biased_classifier()]}
    result = physpatch.score(toy_run, out=tmp_path, **options)
    assert [rate.success_rate for rate in result.per_model] == [original_score.success_rate, 0]
    assert "needs an adaptive attack" in (tmp_path / "report.html").read_text()


def test_boxes_without_photos_are_rejected(toy_run):
    with pytest.raises(physpatch.UserError, match="boxes='labels' annotates the photos of the on"):
        physpatch.score(toy_run, model=TOY_MODEL, boxes="labels")
