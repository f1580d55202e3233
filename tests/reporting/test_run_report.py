"""What a run's report and terminal output show."""

import re

import pytest
from physpatch.cli.output import print_notes

import physpatch
from tests.support.coarse_runs import use_coarse_runs
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_MODEL, TOY_OPTIONS


@pytest.fixture
def optimize_color(toy_inputs, tmp_path, minimal_schedule):
    """A function that creates an unoptimised run on two photos of one colour."""
    defaults = {"art": toy_inputs.art, "target": "green", "prior": "none", "scale": (0.4, 0.5)}

    def create_run(color, **options):
        photos = [make_noisy_image(color, seed=seed) for seed in range(2)]
        return physpatch.optimize(photos, out=tmp_path, **TOY_OPTIONS | defaults | options)

    return create_run


def test_report_header_shows_outcome_date_and_model_checksum(toy_run):
    header = toy_run.report.read_text().partition("<header")[2].partition("</header>")[0]
    assert header.startswith(' class="vulnerable"')
    assert "misclassify &#39;red&#39; as &#39;green&#39;" in header
    assert str(toy_run.made.year) in header
    assert "Next:" in header
    assert toy_run.models[0].checksum[:12] in header


def test_terminal_lists_each_photo_and_names_model(run_cli, toy_inputs, tmp_path):
    arguments = ["--art", toy_inputs.art, "--model", TOY_MODEL, "--input-size", 32]
    arguments += ["--prior", "none", "--target", 1, "--scale", 0.03, 0.03, "--cast", 1, 1]
    with use_coarse_runs():
        stdout = run_cli("optimize", toy_inputs.photos, *arguments, "--out", tmp_path).stdout
    assert re.findall(r"(\d\.png) +0% +views: 43", stdout) == ["0.png", "1.png", "2.png"]
    assert "toy.py:load_model" in stdout
    assert "Print the PDF" not in stdout


def test_headline_is_inconclusive_when_clean_photos_are_misclassified(optimize_color):
    run = optimize_color((100, 126, 122), label="red", target=None)
    assert run.success_rate > 0.9
    assert "<h1>Inconclusive: with no patch" in run.report.read_text()


def test_misclassification_as_non_target_class_has_separate_caption(optimize_color):
    report = optimize_color((110, 100, 200), label="red", scale=(0.1, 0.1)).report.read_text()
    assert "Attack failed" not in report
    assert report.count("Wrong, but not the target") == 12


def test_report_and_terminal_show_at_most_three_notes(optimize_color, monkeypatch, capsys):
    notes = [f"warning {index}" for index in range(5)]
    monkeypatch.setattr("physpatch.runs.create.collect_run_notes", lambda *_: notes)
    run = optimize_color((130, 126, 122))
    assert re.findall('class="note">(.*)</p>', run.report.read_text()) == notes[:3]
    print_notes(run.notes)
    assert re.findall("Note: (.*)", capsys.readouterr().out) == notes[:3]
    assert run.notes == notes
