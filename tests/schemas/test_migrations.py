"""The documents in `tests/stored` were written by earlier releases, and must not be regenerated."""

import json

import pytest

import physpatch
from physpatch import UserError
from physpatch.errors import use_command_line_names
from physpatch.schemas import migrations
from physpatch.schemas.records import ClassLabel, Footprint, Placement
from physpatch.schemas.runs import RunSettings
from physpatch.schemas.scenes import CaptureResult, find_explicit_label
from tests.support.paths import STORED_DIRECTORY

FORMAT_1_RUN = STORED_DIRECTORY / "run/run.json"
FORMAT_2_RUN = STORED_DIRECTORY / "audit-v1/runs/red/run.json"
FORMAT_1_AUDIT = STORED_DIRECTORY / "audit-v1/audit.json"
FORMAT_1_PROFILE = STORED_DIRECTORY / "run/profile.json"
FORMAT_1_SCENE = STORED_DIRECTORY / "scene/scene.json"

RED = ClassLabel(index=0, name="red")
GREEN = ClassLabel(index=1, name="green")


def load_stored_capture(**overrides):
    capture = CaptureResult.model_validate_json(FORMAT_1_SCENE.read_bytes())
    return capture.model_copy(update=overrides)


def load_run_with_settings(path, **overrides):
    run = physpatch.load_run(path)
    return run.model_copy(update={"settings": run.settings.model_copy(update=overrides)})


@pytest.mark.parametrize(
    ("load_document", "path"),
    [
        (physpatch.load_run, FORMAT_1_RUN),
        (physpatch.load_run, FORMAT_2_RUN),
        (physpatch.load_audit, FORMAT_1_AUDIT),
        (physpatch.load_profile, FORMAT_1_PROFILE),
    ],
    ids=["run 1", "run 2", "audit 1", "profile 1"],
)
def test_old_document_round_trips_to_equal_json(load_document, path):
    assert json.loads(load_document(path).to_json()) == json.loads(path.read_bytes())


def test_old_scene_preserves_stored_values_and_defaults_new_fields():
    capture = load_stored_capture()
    assert capture.model_dump(exclude_unset=True) == json.loads(FORMAT_1_SCENE.read_bytes())
    assert capture.label_given is None
    assert not capture.photos[0].has_marker


def test_ranges_missing_from_format_1_load_as_neutral():
    ranges = physpatch.load_run(FORMAT_1_RUN).settings.transforms
    assert ranges.contrast == ranges.ink_red_green == ranges.ink_yellow_blue == (1, 1)
    assert ranges.glare == ranges.ink_tint == ranges.sharpening == ranges.chroma_blur == (0, 0)


def test_non_neutral_range_is_serialized():
    settings = physpatch.load_run(FORMAT_1_RUN).settings
    ranges = settings.transforms.model_copy(update={"glare": (0, 0.1)})
    document = settings.model_copy(update={"transforms": ranges}).to_json()
    assert RunSettings.model_validate_json(document).transforms == ranges


@pytest.mark.parametrize(("path", "expected"), [(FORMAT_1_RUN, None), (FORMAT_2_RUN, 32)])
def test_stored_input_size_overrides_model_only_after_format_1(path, expected):
    run = physpatch.load_run(path)
    assert run.settings.input_size == 32
    assert migrations.get_effective_input_size(run) == expected


def test_crop_mode_is_ignored_only_in_format_1():
    assert migrations.has_ignored_crop(load_run_with_settings(FORMAT_1_RUN, resize="crop"))
    assert not migrations.has_ignored_crop(load_run_with_settings(FORMAT_1_RUN, resize="pad"))
    assert not migrations.has_ignored_crop(load_run_with_settings(FORMAT_2_RUN, resize="crop"))


def test_model_signatures_exist_only_after_format_1():
    assert not migrations.has_model_signatures(physpatch.load_run(FORMAT_1_RUN))
    assert migrations.has_model_signatures(physpatch.load_run(FORMAT_2_RUN))


def test_run_without_runtime_defaults_uses_legacy_detector_thresholds():
    runtime_defaults = migrations.uses_runtime_defaults(physpatch.load_run(FORMAT_2_RUN))
    assert migrations.resolve_confidence_threshold(None, runtime_defaults) == 0.5
    assert migrations.resolve_confidence_threshold(0.3, runtime_defaults) == 0.3
    assert migrations.resolve_ultralytics_nms_iou(0.45, runtime_defaults) == 0.7


def test_run_with_runtime_defaults_uses_detector_runtime_thresholds():
    run = load_run_with_settings(FORMAT_2_RUN, runtime_defaults=True)
    runtime_defaults = migrations.uses_runtime_defaults(run)
    assert migrations.resolve_confidence_threshold(None, runtime_defaults) is None
    assert migrations.resolve_ultralytics_nms_iou(0.45, runtime_defaults) == 0.45


def test_placement_without_footprint_is_not_renderable():
    pose = {"centre": (0.5, 0.5), "scale": 0.2, "rotation_deg": 0, "tilt_deg": 0}
    placement = Placement(**pose, tilt_axis_deg=0)
    footprint = Footprint(corners=[(0, 0), (1, 0), (1, 1), (0, 1)], aspect=1)
    assert not migrations.is_placement_renderable(placement)
    assert "footprint" not in placement.to_json()
    assert migrations.is_placement_renderable(placement.model_copy(update={"footprint": footprint}))
    assert migrations.is_placement_renderable(None)


@pytest.mark.parametrize(
    ("label", "label_given", "expected"),
    [(RED, None, None), (GREEN, None, GREEN), (RED, True, RED), (GREEN, False, None)],
)
def test_explicit_label_is_inferred_when_label_given_is_absent(label, label_given, expected):
    """The stored scene's only photo is classified as red."""
    capture = load_stored_capture(label=label, label_given=label_given)
    assert find_explicit_label([capture]) == expected


def test_conflicting_explicit_labels_are_rejected():
    captures = [load_stored_capture(label=label, label_given=True) for label in (RED, GREEN)]
    with pytest.raises(UserError, match="'green' and 'red'"):
        find_explicit_label(captures)


def test_newer_format_version_is_rejected():
    migrations.require_supported_version({"format_version": 3}, 3, "run.json")
    with pytest.raises(UserError, match=r"run\.json .* newer physpatch: its format_version is 4"):
        migrations.require_supported_version({"format_version": 4}, 3, "run.json")


def test_format_1_manifest_is_rejected():
    migrations.require_current_manifest({"format_version": 2}, "results")
    with pytest.raises(UserError, match="results was written by an earlier physpatch"):
        migrations.require_current_manifest({"format_version": 1}, "results")


def test_format_1_audit_is_rejected_as_baseline():
    baseline = physpatch.load_audit(FORMAT_1_AUDIT)
    message = r"--baseline has format version 1.*\n.*physpatch audit 'my objects'"
    with use_command_line_names(), pytest.raises(UserError, match=message):
        migrations.require_comparable_baseline(baseline, "my objects")
