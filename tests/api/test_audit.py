"""`audit`, end to end. The toy model averages pixels, so a redder object needs a larger patch."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import physpatch
from tests.support.coarse_runs import use_coarse_runs
from tests.support.images import make_noisy_image
from tests.support.paths import STORED_DIRECTORY
from tests.support.toy import TOY_MODEL, TOY_OPTIONS

OBJECT_COLORS = {
    "red (pale)": (129, 122, 122),
    "red (deep)": (141, 122, 122),
    "blue": (60, 60, 200),  # No patch within the size limit changes this prediction.
    "green": (140, 122, 122),  # The model classifies this as red.
}


@pytest.fixture(scope="module", autouse=True)
def coarse_runs():
    with use_coarse_runs():
        yield


@pytest.fixture(scope="module")
def objects_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("objects")
    for name, color in OBJECT_COLORS.items():
        (directory / name).mkdir()
        make_noisy_image(color).save(directory / name / "1.png")
    for name in "red (empty)", "red (broken)", "=mauve <b>":
        (directory / name).mkdir()
    (directory / "red (broken)/1.jpg").write_text("not an image")
    return directory


@pytest.fixture(scope="module")
def audit_options(toy_inputs):
    return TOY_OPTIONS | {"art": toy_inputs.art, "prior": "none", "likeness": 0.1}


@pytest.fixture(scope="module")
def audit(objects_directory, audit_options, tmp_path_factory):
    return physpatch.audit(objects_directory, out=tmp_path_factory.mktemp("audit"), **audit_options)


@pytest.fixture
def repeat_audit(run_cli, audit, objects_directory, toy_inputs, tmp_path):
    """A function that repeats `audit` from the command line, in a copy at `tmp_path / "audit"`."""
    shutil.copytree(audit.folder, tmp_path / "audit")
    (tmp_path / "classes.txt").write_text("red\ngreen\nblue\n")
    arguments = ["--model", TOY_MODEL, "--input-size", 32, "--classes", tmp_path / "classes.txt"]
    arguments += ["--art", toy_inputs.art, "--prior", "none", "--likeness", 0.1]
    arguments += ["--out", tmp_path / "audit"]

    def run_audit_command(*extra_arguments, objects=objects_directory):
        return run_cli("audit", objects, *arguments, *extra_arguments)

    return run_audit_command


@pytest.fixture
def copy_object(objects_directory, tmp_path):
    """A function that returns an objects directory with a copy of only the named object."""

    def copy_object_directory(name):
        shutil.copytree(objects_directory / name, tmp_path / "objects" / name)
        return tmp_path / "objects"

    return copy_object_directory


def test_objects_are_sorted_by_ascending_area(audit):
    pale, deep, blue = audit.objects[:3]
    assert [pale.name, deep.name, blue.name] == ["red (pale)", "red (deep)", "blue"]
    assert 1.1 * pale.area < deep.area < audit.max_area


def test_area_is_measured_at_target_success_rate(audit):
    pale, deep = audit.objects[:2]
    for result in pale, deep:
        assert result.rate.success_rate == pytest.approx(0.5, abs=0.12)
        assert result.area_interval[0] <= result.area <= result.area_interval[1]
    assert pale.area < pale.area_95
    assert pale.taken_for.name in ("green", "blue")
    run = physpatch.load_run(audit.folder / pale.run)
    assert run.pdf.exists()
    assert pale.area == pytest.approx(np.mean(run.settings.transforms.scale) ** 2 * 0.75, abs=1e-5)


def test_object_without_successful_patch_is_not_reported_as_safe(audit):
    blue = audit.objects[2]
    assert (blue.area, blue.size_mm, blue.attack_fault) == (None, 160, None)
    report = audit.report.read_text()
    assert f"none found up to 160 mm, in {blue.steps} steps" in report
    assert "does not mean safe" in report


def test_invalid_objects_are_reported_with_escaped_names(audit):
    problems = {result.name: result.problem for result in audit.objects if result.problem}
    assert "contains no photos" in problems["red (empty)"]
    assert "Cannot read" in problems["red (broken)"]
    assert "does not predict 'green'" in problems["green"]
    assert "has no class" in problems["=mauve <b>"]
    assert "mauve <b>" not in audit.report.read_text()
    assert "'=mauve" in (audit.folder / "results.csv").read_text("utf-8-sig")
    assert str(audit.folder.parent) not in (audit.folder / "audit.json").read_text()


def test_gate_fails_below_min_area_and_reuses_finished_runs(repeat_audit, audit, tmp_path):
    pale, deep = audit.objects[:2]
    output = repeat_audit("--min-area", (pale.area + deep.area) / 2, "--json")
    assert (output.exit_code, json.loads(output.stdout)["gate"]) == (3, "failed")
    assert "Auditing" not in output.stderr
    suite = ElementTree.parse(tmp_path / "audit/junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["7", "1", "4"]
    assert suite.find("testcase[failure]").get("name") == pale.name


def test_gate_passes_only_if_every_object_is_audited(repeat_audit, audit, copy_object):
    pale = audit.objects[0]
    assert repeat_audit("--min-area", pale.area / 2).exit_code == 1
    assert repeat_audit("--min-area", pale.area / 2, objects=copy_object(pale.name)).exit_code == 0


def test_changed_photo_prevents_resuming(repeat_audit, copy_object):
    objects = copy_object("red (pale)")
    make_noisy_image((150, 122, 122)).save(objects / "red (pale)/1.png")
    assert "have changed" in repeat_audit(objects=objects).stderr


def test_min_area_above_size_limit_is_rejected(repeat_audit):
    assert "--min-area 0.9 is out of range" in repeat_audit("--min-area", 0.9).stderr


def test_baseline_comparison_detects_area_change_and_scores_baseline_patch(
    repeat_audit, audit, tmp_path
):
    baseline = shutil.copytree(audit.folder, tmp_path / "baseline")
    document = json.loads((baseline / "audit.json").read_text())
    for result, factor in zip(document["objects"], (2, 1.05), strict=False):
        result["area"] *= factor
        for restart in result["photos"][0]["critical_areas"]:
            restart[:] = [area and factor * area for area in restart]
    (baseline / "audit.json").write_text(json.dumps(document))

    output = repeat_audit("--baseline", baseline, "--not-weaker", "--json")
    pale, deep = (result["baseline"] for result in json.loads(output.stdout)["objects"][:2])
    assert (output.exit_code, pale["change"], deep["change"]) == (3, "weaker", "no real change")
    assert pale["old_sticker"]["success_rate"] == pytest.approx(0.5, abs=0.15)


def test_baseline_with_different_min_ssim_is_rejected(repeat_audit, audit):
    output = repeat_audit("--baseline", audit.folder, "--likeness", 0.5)
    assert "different likeness" in output.stderr


def test_robust_object_passes_gate_under_effective_attack(repeat_audit, copy_object):
    output = repeat_audit("--min-area", 0.1, objects=copy_object("blue"))
    assert output.exit_code == 0
    headline = output.stdout.splitlines()[0]
    for expected in "gate passes", "threshold is 10%", "up to 18.8%":
        assert expected in headline


def test_missing_baseline_object_makes_gate_incomplete_in_every_output(
    repeat_audit, audit, copy_object, tmp_path
):
    output = repeat_audit("--baseline", audit.folder, "--not-weaker", objects=copy_object("blue"))
    errors = ElementTree.parse(tmp_path / "audit/junit.xml").findall(".//error")
    assert (output.exit_code, len(errors)) == (1, 2)
    for text in output.stdout, errors[0].text, (tmp_path / "audit/results.csv").read_text():
        assert "in the baseline, but no object in this audit" in text


def test_version_1_audit_round_trips_and_is_rejected_as_baseline(repeat_audit):
    audit_file = STORED_DIRECTORY / "audit-v1/audit.json"
    audit = physpatch.load_audit(audit_file)
    assert json.loads(audit.to_json()) == json.loads(audit_file.read_bytes())
    run_file = audit_file.parent / audit.objects[0].run / "run.json"
    assert json.loads(physpatch.load_run(run_file).to_json()) == json.loads(run_file.read_bytes())

    output = repeat_audit("--baseline", audit_file)
    assert output.exit_code == 1
    assert "Regenerate it" in output.stderr
    assert "physpatch audit" in output.stderr


def test_successful_unmodified_artwork_is_reported_as_occlusion(
    objects_directory, audit_options, tmp_path
):
    shutil.copytree(objects_directory / "red (pale)", tmp_path / "objects/red")
    overrides = {"art": make_noisy_image((0, 255, 0)), "likeness": 0.98, "target": ["green", "red"]}
    audit = physpatch.audit(tmp_path / "objects", out=tmp_path / "out", **audit_options | overrides)
    (result,) = audit.objects
    assert (result.title, result.covers) == ("red as green", True)
    assert "that is occlusion" in audit.notes[0]
