"""An ensemble's inputs, classes and `prepare_gradients`."""

import pytest
import torch
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.models.classes import ClassNames
from physpatch.models.ensemble import Ensemble
from physpatch.models.surrogate import SurrogateModel
from tests.support.classifiers import COFFEE_PHOTO, load_single_model, predict_logits
from tests.support.toy import TOY_MODEL, TOY_OPTIONS, MeanColorClassifier

CHECK_IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def test_members_with_different_classes_are_rejected():
    four_class_network = nn.Sequential(MeanColorClassifier(), nn.Linear(3, 4))
    model = physpatch.load_model([TOY_MODEL, four_class_network], input_size=8)
    with pytest.raises(UserError, match="different classes"):
        _ = model.classes


def test_preprocess_returns_one_batch_per_distinct_preprocessing():
    members = [load_single_model(TOY_MODEL, input_size=size) for size in (8, 16, 8)]
    model = Ensemble(members, torch.device("cpu"))
    inputs = model.preprocess([COFFEE_PHOTO])
    assert [batch.shape for batch in inputs.values()] == [(1, 3, 8, 8), (1, 3, 16, 16)]
    expected = [predict_logits(member, COFFEE_PHOTO) for member in members]
    torch.testing.assert_close(model.predict(inputs), expected)


@pytest.mark.parametrize(
    "options", [{}, {"defence": "lgs"}, {"surrogate": TOY_MODEL}], ids=["none", "lgs", "surrogate"]
)
def test_prepare_gradients_returns_copy_that_shares_network(options):
    original = physpatch.load_model(**TOY_OPTIONS, **options)
    (member,) = original.members
    initial_notes = original.notes
    prepared = original.prepare_gradients(CHECK_IMAGES)
    assert prepared.is_prepared
    assert prepared.members[0].network is member.network
    assert not original.is_prepared
    assert original.members == [member]
    assert original.notes == initial_notes


def test_prepare_gradients_is_idempotent():
    prepared = physpatch.load_model(**TOY_OPTIONS).prepare_gradients(CHECK_IMAGES)
    (member,) = prepared.members
    assert prepared.prepare_gradients(CHECK_IMAGES) is prepared
    assert member.prepare_gradients(CHECK_IMAGES) is member


def test_prepare_gradients_enables_defence_gradient_only_in_copy():
    original = physpatch.load_model(**TOY_OPTIONS, defence=nn.Identity())
    prepared = original.prepare_gradients(CHECK_IMAGES)
    assert prepared.notes == []
    assert prepared.undefended.is_prepared
    assert "BPDA" in original.notes[0]
    assert not original.undefended.is_prepared


def test_prepare_gradients_marks_surrogate_equivalent_only_in_copy():
    model, differentiable_copy = (load_single_model(**TOY_OPTIONS) for _ in range(2))
    original = SurrogateModel(model, differentiable_copy, is_copy=True)
    assert original.prepare_gradients(CHECK_IMAGES).gradient_source is None
    assert original.gradient_source is not None
    assert not differentiable_copy.is_prepared


def test_prepare_gradients_preserves_overridden_classes():
    classes = ClassNames(("stop", "go", "wait"))
    model = physpatch.load_model(**TOY_OPTIONS).with_classes(classes)
    assert model.prepare_gradients(CHECK_IMAGES).classes == classes
