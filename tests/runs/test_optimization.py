"""Per-photo rates, infeasible photos and the test split. A redder photo is harder to attack."""

from statistics import fmean

import pytest
from torch import nn

import physpatch
from physpatch.eot.pipeline import EOTPipeline
from physpatch.reporting.headlines import build_run_headline
from physpatch.runs.optimization import OptimizationRunner
from physpatch.schemas.profiles import LUT_INPUT_COLORS, PrinterProfile
from physpatch.schemas.records import Rate
from tests.support.coarse_runs import use_coarse_runs
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_OPTIONS, MeanColorClassifier

INFEASIBLE_PHOTO = make_noisy_image((250, 0, 0))


class InteriorMaskingDefence(nn.Module):
    """Replaces all but the border pixels, and therefore the patch, with a constant red."""

    def forward(self, images):
        defended = images.clone()
        defended[..., 1:-1, 1:-1] = images.new_tensor([0.6, 0.5, 0.5])[:, None, None]
        return defended


def make_photos(count):
    return [make_noisy_image((130, 126, 122), seed=seed) for seed in range(count)]


@pytest.fixture(scope="module", autouse=True)
def coarse_runs():
    with use_coarse_runs():
        yield


@pytest.fixture(scope="module")
def optimize_photos(toy_inputs, tmp_path_factory):
    """A function that optimises a red-to-green patch on the given photos, with no prior."""
    defaults = {"art": toy_inputs.art, "target": "green", "prior": "none", "scale": (0.4, 0.5)}
    defaults["model"] = MeanColorClassifier()

    def optimize_patch(photos, **options):
        directory = tmp_path_factory.mktemp("run")
        return physpatch.optimize(photos, out=directory, **TOY_OPTIONS | defaults | options)

    return optimize_patch


@pytest.fixture(scope="module")
def feasible_run(optimize_photos):
    return optimize_photos(make_photos(3))


def test_infeasible_photo_is_scored_but_does_not_increase_distortion(optimize_photos, feasible_run):
    run = optimize_photos([*make_photos(3), INFEASIBLE_PHOTO])
    rates = [photo.success_rate for photo in run.per_photo]
    assert [photo.n for photo in run.per_photo] == [32] * 4
    assert rates[3] == 0
    assert min(rates[:3]) > 0.85
    assert run.success_rate == pytest.approx(fmean(rates))
    assert run.interval[0] < 0.5
    assert "No patch works on 0003.png" in run.notes[0]
    assert run.likeness.colour_error == pytest.approx(feasible_run.likeness.colour_error, rel=0.25)


def test_infeasible_photo_does_not_increase_size(optimize_photos):
    options = {"scale": (0.2, 0.25), "max_size": "200mm", "likeness": 0.3}
    expected_mm = optimize_photos(make_photos(2), **options).settings.size_mm
    run = optimize_photos([*make_photos(2), INFEASIBLE_PHOTO], **options)
    assert expected_mm < 180
    assert run.settings.size_mm == pytest.approx(expected_mm, rel=0.12)


def test_patch_and_rate_are_invariant_to_photo_order(optimize_photos, feasible_run):
    run = optimize_photos(make_photos(3)[::-1])
    assert run.patch.read_bytes() == feasible_run.patch.read_bytes()
    assert run.rate == feasible_run.rate
    expected_margins = [photo.mean_margin for photo in reversed(feasible_run.per_photo)]
    assert [photo.mean_margin for photo in run.per_photo] == expected_margins


def test_optimizer_never_renders_test_split(optimize_photos, monkeypatch):
    rendered_names = set()
    original_optimize_patch = OptimizationRunner.optimize_patch
    original_render = EOTPipeline.render_batch

    def render_and_record_names(eot, patch_rgba, batch):
        indices = batch.params.photo_index.tolist()
        rendered_names.update(eot.backgrounds[index].name for index in indices)
        return original_render(eot, patch_rgba, batch)

    def optimize_with_recording(runner, inputs):
        with monkeypatch.context() as render_patch:
            render_patch.setattr(EOTPipeline, "render_batch", render_and_record_names)
            return (yield from original_optimize_patch(runner, inputs))

    monkeypatch.setattr(OptimizationRunner, "optimize_patch", optimize_with_recording)
    run = optimize_photos(make_photos(12))
    assert rendered_names == {photo.file for photo in run.per_photo if not photo.held_out}
    assert (len(rendered_names), run.test_rate.n) == (8, 4 * 11)
    assert "4 test photos" in run.report.read_text()


def test_printer_profile_narrows_confidence_interval(optimize_photos):
    profile = PrinterProfile.from_table(0.1 + 0.8 * LUT_INPUT_COLORS, source="icc")
    options = {"success": 0.5, "cast": (0.99, 1.01)}
    generic_low, generic_high = optimize_photos(make_photos(8), **options).interval
    low, high = optimize_photos(make_photos(8), profile=profile, **options).interval
    assert high - low < 0.8 * (generic_high - generic_low)


def test_size_search_finishes_under_short_time_limit(optimize_photos):
    run = optimize_photos(make_photos(2), max_size="160mm", max_seconds=0.01)
    assert run.stopped == "time limit"
    assert run.patch.exists()


def test_headline_recommends_printing_only_for_nonzero_rate(feasible_run):
    failed_run = feasible_run.model_copy(update=dict(Rate.from_counts(0, 200)))
    assert "Print" in build_run_headline(feasible_run).next_step
    assert "Print" not in build_run_headline(failed_run).next_step


@pytest.mark.parametrize(
    ("defence", "expected"),
    [(nn.Identity(), "The defence did not help"), (InteriorMaskingDefence(), "The defence helped")],
    ids=["identity", "masking"],
)
def test_report_compares_defended_run_with_undefended_reference(optimize_photos, defence, expected):
    assert expected in optimize_photos(make_photos(2), defence=defence).report.read_text()
