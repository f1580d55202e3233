"""`physpatch.optimize` from end to end, on the toy model."""

import json
import re
import shutil

import numpy as np
import pypdfium2
import pytest
import torch
from PIL import Image, ImageDraw
from skimage.metrics import structural_similarity
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.config import PAPER_RANGES
from physpatch.patch import methods
from physpatch.patch.config import OptimizerConfig, PaperConfig
from physpatch.reporting.notes import PREVIOUS_PATCH_BETTER_NOTE, collect_run_notes
from physpatch.runs import save
from physpatch.schemas.records import Rate
from tests.support.images import make_noisy_image
from tests.support.paths import REPOSITORY_ROOT
from tests.support.schedules import use_short_schedule
from tests.support.toy import TOY_MODEL, MeanColorClassifier

# With these EOT ranges, only the patch's position and scale vary.
IDENTITY_RANGES = PAPER_RANGES | {"brightness": (1, 1)}


@pytest.fixture(autouse=True)
def omit_plots(monkeypatch):
    """Plots take longer than a short run. `toy_run` is created before this, and has them."""
    for name in "plot_sweeps", "plot_history":
        monkeypatch.setattr(save, name, lambda _run: {})


def read_pixels(path):
    return np.asarray(Image.open(path)).astype(int)


def read_thumbnail(path):
    return np.asarray(Image.open(path).convert("RGB").resize((64, 64), Image.Resampling.LANCZOS))


def test_patch_succeeds_and_controls_fail(toy_run):
    assert toy_run.success_rate >= 0.9
    assert toy_run.controls.bare.success_rate < 0.5
    assert toy_run.controls.artwork.success_rate < 0.5
    red, green, blue, _ = (read_pixels(toy_run.patch) - read_pixels(toy_run.artwork)).mean((0, 1))
    assert green > max(red, blue)


def test_perturbation_is_near_analytic_minimum(optimize_toy, tmp_path):
    """The patch covers 3/16 of the input, and elsewhere red exceeds green by 4 levels.

    In the patch, green must therefore exceed red by about 13 / 3 * 4 = 17 levels.
    """
    run = optimize_toy(tmp_path, **IDENTITY_RANGES, scale=(0.5, 0.5))
    red, green, _, _ = read_pixels(run.patch).mean((0, 1))
    assert run.success_rate >= 0.9
    assert 15 < green - red < 26


def test_lower_target_success_rate_reduces_color_error(optimize_toy, toy_run, tmp_path):
    run = optimize_toy(tmp_path, success=0.6)
    assert 0.5 < run.success_rate < toy_run.success_rate
    assert run.likeness.colour_error < toy_run.likeness.colour_error


def test_seed_determines_patch_file(optimize_toy, tmp_path):
    def read_patch(name, seed):
        return optimize_toy(tmp_path / name, seed=seed, max_seconds=0.08).patch.read_bytes()

    first = read_patch("first", seed=0)
    assert read_patch("same", seed=0) == first
    assert read_patch("different", seed=1) != first


def test_unreachable_objective_is_reported_with_hints(optimize_toy, tmp_path):
    run = optimize_toy(tmp_path, **IDENTITY_RANGES, scale=(0.03, 0.03), prior="none")
    assert not run.goal_reached
    assert run.success_rate == 0
    assert run.stopped == "out of reach"
    assert re.search("not reached.*larger patch.*target class closer", run.notes[0])


def test_adversarial_artwork_control_adds_note(optimize_toy, tmp_path):
    make_noisy_image((0, 255, 0)).save(tmp_path / "green.png")
    run = optimize_toy(tmp_path / "run", art=tmp_path / "green.png", max_seconds=0.2)
    assert run.stopped == "time limit"
    assert any("unmodified artwork already succeeds" in note for note in run.notes)


def test_score_is_computed_from_saved_file(optimize_toy, tmp_path, monkeypatch):
    """Saving replaces the patch with a red image, which the score must reflect."""
    monkeypatch.setattr(save, "to_image", lambda tensor: Image.new("RGBA", (40, 30), "red"))
    assert optimize_toy(tmp_path, max_seconds=0.5).success_rate == 0


def test_alpha_and_masked_pixels_are_preserved(optimize_toy, tmp_path):
    alpha = Image.new("L", (90, 60))
    ImageDraw.Draw(alpha).ellipse((0, 0, 89, 59), 255)
    artwork = make_noisy_image((128, 128, 128), (90, 60))
    artwork.putalpha(alpha)
    artwork.save(tmp_path / "art.png")
    mask = Image.new("L", (90, 60))
    mask.paste(255, (0, 0, 45, 60))
    mask.save(tmp_path / "mask.png")
    with use_short_schedule():
        run = optimize_toy(tmp_path / "run", art=tmp_path / "art.png", mask=tmp_path / "mask.png")
    pixels = read_pixels(run.patch)
    is_modified = (pixels != np.asarray(artwork)).any(2) & (np.asarray(alpha) > 0)
    assert is_modified[:, :45].any()
    assert not is_modified[:, 45:].any()
    assert (pixels[..., 3] == np.asarray(alpha)).all()


def test_ensemble_success_requires_every_model(optimize_toy, tmp_path):
    red_bias = nn.Linear(3, 3)
    red_bias.load_state_dict({"weight": torch.eye(3), "bias": torch.tensor([99.0, 0, 0])})
    robust_model = nn.Sequential(MeanColorClassifier(), red_bias)
    with use_short_schedule():
        run = optimize_toy(tmp_path, model=[TOY_MODEL, robust_model], method="advpatch")
    assert [rate.success_rate for rate in run.per_model] == pytest.approx([1, 0], abs=0.1)
    assert run.success_rate == 0


def test_advcam_has_lower_color_error_than_advpatch(optimize_toy, tmp_path):
    with use_short_schedule():
        advpatch_run = optimize_toy(tmp_path / "advpatch", method="advpatch")
    advcam_run = optimize_toy(tmp_path / "advcam", method="advcam")
    assert advpatch_run.success_rate >= 0.9
    assert advcam_run.success_rate >= 0.9
    assert advcam_run.likeness.colour_error < advpatch_run.likeness.colour_error


def test_paper_preset_logs_duration_and_uses_paper_ranges(
    optimize_toy, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(methods, "DEFAULT_CONFIG", OptimizerConfig(paper=PaperConfig(steps=3)))
    run = optimize_toy(tmp_path, preset="paper")
    assert "will take about" in caplog.text
    assert run.steps == 3
    assert Image.open(run.patch).width == 224
    assert run.settings.transforms.rotation_deg == (0, 0)


def test_report_is_self_contained_and_headline_mentions_simulation(toy_run):
    html = toy_run.report.read_text()
    url_prefixes = re.findall(r'(?:src|href)="(.{5})', html)
    # These are the patch and artwork, the photos, the examples, the sweeps and the history plots.
    assert len(url_prefixes) == 2 + 3 + 12 + 3 + 2
    assert set(url_prefixes) == {"data:"}
    assert "simulation" in re.search("<h1>(.*)</h1>", html)[1]


def test_run_contains_no_absolute_path_and_loads_after_move(toy_run, tmp_path):
    for file in toy_run.report, toy_run.folder / "run.json":
        assert str(toy_run.folder.parent) not in file.read_text()
        assert str(REPOSITORY_ROOT / "tests") not in file.read_text()
    moved_run = physpatch.load_run(shutil.copytree(toy_run.folder, tmp_path / "moved"))
    assert moved_run.to_json() == toy_run.to_json()
    assert moved_run.patch.is_file()


def test_load_run_rejects_newer_format_version(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer physpatch"):
        physpatch.load_run(tmp_path)


def test_saved_patch_meets_min_ssim(optimize_toy, toy_run, tmp_path):
    min_ssim = (1 + toy_run.likeness.ssim) / 2
    run = optimize_toy(tmp_path, likeness=min_ssim, prior="none")
    patch, artwork = read_thumbnail(run.patch), read_thumbnail(run.artwork)
    assert min_ssim <= structural_similarity(patch, artwork, channel_axis=2) < min_ssim + 0.03


def test_max_size_enlarges_patch_and_pdf_uses_new_width(optimize_toy, tmp_path):
    options = {"scale": (0.1, 0.1), "size": "20mm", "max_size": "120mm", "likeness": 0.9}
    with use_short_schedule():
        run = optimize_toy(tmp_path, prior="none", **IDENTITY_RANGES, **options)
    assert run.success_rate >= 0.9
    assert run.likeness.ssim >= 0.9
    assert 30 < run.settings.size_mm < 120
    assert run.settings.transforms.scale[0] == pytest.approx(run.settings.size_mm / 200)
    text = pypdfium2.PdfDocument(run.pdf)[0].get_textpage().get_text_range()
    assert f"{run.settings.size_mm:g} mm wide" in text
    assert tmp_path.name in text


def test_low_similarity_headline_suggests_max_size(run_cli, toy_inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("physpatch.schemas.runs.MIN_RECOGNIZABLE_SSIM", 1)
    arguments = [toy_inputs.photos, "--out", tmp_path, "--art", toy_inputs.art]
    arguments += ["--model", TOY_MODEL, "--input-size", 32, "--target", 1]
    arguments += ["--prior", "none", "--scale", 0.4, 0.5, "--max-seconds", 0.3]
    lines = run_cli("optimize", *arguments).stdout.splitlines()
    assert "low similarity to the artwork" in lines[0]
    assert lines[1].endswith(f"--max-seconds 0.3 --max-size 160mm --out {tmp_path}-larger")


@pytest.mark.parametrize(("previous_successes", "has_note"), [(70, True), (52, False), (20, False)])
def test_note_reports_significantly_better_previous_patch(toy_run, previous_successes, has_note):
    previous_rate = Rate.from_counts(previous_successes, 100)
    controls = toy_run.controls.model_copy(update={"previous": previous_rate})
    run = toy_run.model_copy(update={**dict(Rate.from_counts(50, 100)), "controls": controls})
    assert (PREVIOUS_PATCH_BETTER_NOTE in collect_run_notes(run)) == has_note
