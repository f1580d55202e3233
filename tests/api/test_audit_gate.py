"""The audit's gate, end to end, with changes to the model, the photos and the attack."""

from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import physpatch
from tests.support.coarse_runs import use_coarse_runs
from tests.support.images import make_noisy_image

# These are the red levels of the baseline's photos. No patch succeeds on the last one.
BASELINE_LEVELS = [130, 130, 124, 220]


class BiasedMeanColorClassifier(nn.Module):
    def __init__(self, red_bias=0.0, channel_order=(0, 1, 2)):
        super().__init__()
        self.register_buffer("bias", torch.tensor([red_bias, 0, 0]))
        self.channel_order = list(channel_order)

    def forward(self, images):
        return 200 * images.mean((2, 3))[:, self.channel_order] + self.bias


@pytest.fixture(scope="module", autouse=True)
def coarse_runs():
    with use_coarse_runs():
        yield


@pytest.fixture(scope="module")
def audit_red_object(toy_inputs, tmp_path_factory):
    """A function that audits one object, with a photo for each of `red_levels`."""

    def run_audit(red_levels, red_bias=0.0, name="red", **options):
        directory = tmp_path_factory.mktemp("gate")
        object_directory = directory / "objects" / name
        object_directory.mkdir(parents=True)
        for seed, red_level in enumerate(red_levels):
            photo = make_noisy_image((red_level, 122, 122), seed=seed)
            photo.save(object_directory / f"{seed}.png")
        return physpatch.audit(
            directory / "objects",
            out=directory / "audit",
            model=BiasedMeanColorClassifier(red_bias),
            input_size=32,
            classes=["red", "green", "blue"],
            art=toy_inputs.art,
            prior="none",
            likeness=0.1,
            **options,
        )

    return run_audit


@pytest.fixture(scope="module")
def baseline(audit_red_object):
    return audit_red_object(BASELINE_LEVELS, min_area=0.15)


def test_infeasible_photo_is_reported_and_does_not_make_gate_pass(baseline):
    (result,) = baseline.objects
    assert (baseline.gate, result.area_95) == ("failed", None)
    assert result.area < 0.08
    assert result.notes[0] == "No patch works on 3.png."
    failure = ElementTree.parse(baseline.folder / "junit.xml").find(".//failure")
    assert "threshold is 15%" in failure.text


def test_same_model_is_unchanged_with_photo_removed_and_directory_renamed(
    audit_red_object, baseline
):
    audit = audit_red_object(
        BASELINE_LEVELS[:3], name="Red", baseline=baseline, not_weaker=True, seed=1
    )
    comparison = audit.objects[0].baseline
    assert (audit.gate, comparison.change) == ("passed", "no real change")
    assert comparison.paired_photo_count == 3


@pytest.mark.usefixtures("minimal_schedule")
def test_loss_of_clean_accuracy_fails_gate(audit_red_object, baseline):
    audit = audit_red_object(BASELINE_LEVELS, red_bias=-2, baseline=baseline, not_weaker=True)
    (result,) = audit.objects
    assert (audit.gate, result.clean_accuracy.success_rate) == ("failed", 0.75)
    assert "3 of 4 unpatched photos" in result.gate_reason


def test_model_that_misclassifies_most_photos_fails_gate_without_run(audit_red_object, baseline):
    audit = audit_red_object(BASELINE_LEVELS, red_bias=-20, baseline=baseline, not_weaker=True)
    assert (audit.gate, audit.objects[0].run) == ("failed", None)


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        (
            {"surrogate": BiasedMeanColorClassifier(channel_order=(1, 2, 0))},
            "did not raise the margins",
        ),
        ({"max_seconds": 0.05}, "--max-seconds cut the attack short"),
    ],
    ids=["wrong_surrogate", "time_limit"],
)
def test_ineffective_attack_makes_gate_incomplete(audit_red_object, options, expected_reason):
    audit = audit_red_object([150], min_area=0.02, **options)
    assert audit.gate == "incomplete"
    error = ElementTree.parse(audit.folder / "junit.xml").find(".//error")
    for text in error.text, (audit.folder / "results.csv").read_text(), audit.report.read_text():
        assert expected_reason in text
