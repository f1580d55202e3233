"""Single-logit, multi-label, quantised and surrogate classifiers, through the public commands."""

import pytest
import torch
from torch import nn

import physpatch
from physpatch import UserError
from tests.support.classifiers import COFFEE_PHOTO, FunctionModule, compute_color_logits
from tests.support.exports import SAMPLE_PHOTOS, make_small_classifier
from tests.support.images import make_noisy_image
from tests.support.plots import disable_run_plots


def list_successes(result):
    return [image.outputs["adversarial"].success for image in result.images]


def compute_defect_logit(images):
    """Return a `(B,)` logit that is positive if green exceeds red by more than 10 levels."""
    logits = compute_color_logits(images)
    return logits[:, 1] - logits[:, 0] - 2


def compute_defect_probability(images):
    return (9 * compute_defect_logit(images)).sigmoid()[:, None]


def test_torch_dynamic_int8_module_can_be_attacked(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(make_small_classifier(), {nn.Linear})
    result = physpatch.attack(
        "pgd", SAMPLE_PHOTOS, model=model, input_size="24x32", eps="40/255", out=tmp_path
    )
    assert result.success_rate == 1


def test_surrogate_supplies_gradients_but_not_predictions(tmp_path):
    # To predict green, the model needs a margin that is 20 levels larger than the surrogate's.
    red_bias = torch.tensor([4, 0, 0])
    model = FunctionModule(lambda images: compute_color_logits(images.detach()) + red_bias)
    surrogate = FunctionModule(compute_color_logits)
    images = [make_noisy_image((120 + red_margin, 120, 0), (16, 16)) for red_margin in (4, 20)]
    result = physpatch.attack(
        "pgd", images, model=model, surrogate=surrogate, input_size=16, out=tmp_path
    )
    assert list_successes(result) == [True, False]
    assert "lower bound" in result.notes[0]


@pytest.mark.usefixtures("minimal_schedule")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "resnet50.tv_in1k", "normalize": "0-255", "input_size": 96}, "far too large"),
        (
            {"model": "resnet18.a1_in1k", "normalize": "0 / 0.05", "label": "espresso"},
            "another normalisation",
        ),
    ],
)
def test_optimize_rejects_wrong_normalization(toy_inputs, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        physpatch.optimize(
            COFFEE_PHOTO, art=toy_inputs.art, method="advpatch", out=tmp_path, **options
        )


@pytest.mark.usefixtures("short_schedule")
@pytest.mark.parametrize("compute_output", [compute_defect_logit, compute_defect_probability])
def test_single_logit_model_works_in_every_command(
    optimize_toy, tmp_path, monkeypatch, compute_output
):
    disable_run_plots(monkeypatch)
    options = {
        "model": FunctionModule(compute_output),
        "input_size": 16,
        "classes": ["good", "faulty"],
    }
    photos = [make_noisy_image((120, 120 + offset, 0), (16, 16)) for offset in (-40, 5, 15)]
    capture = physpatch.capture(photos, out=tmp_path / "scene", **options)
    assert [photo.answer.name for photo in capture.photos] == ["good", "good", "faulty"]
    assert physpatch.evaluate(photos, label="good", **options).success_rate == pytest.approx(1 / 3)
    result = physpatch.attack("pgd", photos, out=tmp_path / "pgd", **options)
    assert list_successes(result) == [False, True, True]
    run = optimize_toy(tmp_path / "run", target=None, method="advpatch", **options)
    assert run.success_rate > 0.9


@pytest.mark.parametrize(("target", "expected"), [(None, [True, False]), (2, [False, True])])
def test_multi_label_attack_flips_one_label(tmp_path, target, expected):
    # Each label is active if its channel exceeds level 128, independently of the others.
    model = FunctionModule(lambda images: (3 * (compute_color_logits(images) - 25.6)).sigmoid())
    images = [make_noisy_image(color, (16, 16)) for color in ((138, 220, 60), (200, 220, 118))]
    options = {"model": model, "input_size": 16, "multi_label": True, "label": 0, "target": target}
    assert list_successes(physpatch.attack("pgd", images, out=tmp_path, **options)) == expected
