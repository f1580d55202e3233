"""`optimize` and `audit` resume only if every option that affects the patch is unchanged."""

import inspect
import shutil
from pathlib import Path

import pytest
from PIL import Image

import physpatch
from physpatch import UserError
from physpatch.config import TransformRanges
from physpatch.runs.optimization import OptimizationRunner
from physpatch.schemas.profiles import LUT_INPUT_COLORS, PrinterProfile
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_OPTIONS

# Each value differs from the option's value in `is_manifest_accepted`.
SHARED_CHANGES = {
    "art": "b/art.png",
    "boxes": "b/boxes",
    "size": "70mm",
    "max_size": "120mm",
    "likeness": 0.5,
    "profile": PrinterProfile.from_table(LUT_INPUT_COLORS, source="icc"),
    "paper": "letter",
    "success": 0.8,
    "prior": "b/prior",
    "seed": 1,
    "classes": ["red", "blue", "green"],
    "region": (0.4, 0.4, 0.5, 0.5),
    **{
        name: (field.default[0], sum(field.default) / 2)
        for name, field in TransformRanges.model_fields.items()
        if field.default
    },
}
OPTION_CHANGES = {
    "optimize": {
        **SHARED_CHANGES,
        "backgrounds": "b/objects/red",
        "target": "blue",
        "label": "green",
        "mask": "b/mask.png",
        "wrap": "90mm",
        "digital": True,
        "method": "advpatch",
        "preset": "paper",
        "features": "resnet34.tv_in1k",
    },
    "audit": {**SHARED_CHANGES, "objects": "b/objects", "max_seconds": 100},
}
# A run may resume with another time limit. An audit has a run for each target, and recomputes its
# gate and its comparison on every call.
RESUMABLE_OPTIONS = {
    "optimize": {"max_seconds"},
    "audit": {"target", "min_area", "baseline", "not_weaker"},
}
INPUT_OPTIONS = {"optimize": {"backgrounds": "a/objects/red"}, "audit": {"objects": "a/objects"}}


class OptimizationStartedError(Exception):
    """Raised instead of optimising, once the manifest has been accepted."""


def raise_optimization_started(*_arguments):
    raise OptimizationStartedError


def write_input_files(prior_directory):
    """Write two different sets of inputs to the directories `a` and `b`."""
    for seed, directory in enumerate(map(Path, "ab")):
        (directory / "objects/red").mkdir(parents=True)
        (directory / "boxes").mkdir()
        make_noisy_image((140, 120, 120), seed=seed).save(directory / "objects/red/0.png")
        make_noisy_image((128, 128, 128), seed=seed).save(directory / "art.png")
        (directory / "boxes/0.txt").write_text(f"0 0.5 0.5 0.{5 + seed} 0.5")
        shutil.copytree(prior_directory, directory / "prior")
    Image.new("L", (64, 48), 200).save("b/mask.png")
    with Path("b/prior/scheduler/scheduler_config.json").open("a") as file:
        file.write("\n")


def is_manifest_accepted(command, **options):
    """Run `command` into the directory `out`, and return whether it reached the optimisation."""
    defaults = TOY_OPTIONS | {"art": "a/art.png", "boxes": "a/boxes", "prior": "a/prior"}
    with pytest.raises((OptimizationStartedError, UserError)) as error_info:
        getattr(physpatch, command)(out="out", **defaults | INPUT_OPTIONS[command] | options)
    if error_info.type is UserError:
        error_info.match("contains results for different|have changed")
    return error_info.type is OptimizationStartedError


@pytest.mark.parametrize("command", OPTION_CHANGES)
def test_every_option_that_affects_patch_prevents_resuming(
    command, tiny_prior, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(OptimizationRunner, "optimize_patch", raise_optimization_started)
    write_input_files(tiny_prior)
    changes = OPTION_CHANGES[command]
    parameters = set(inspect.signature(getattr(physpatch, command)).parameters)
    parameters -= {"out", "options", "universal"}  # The last needs a dataset, and has its own test.
    assert parameters <= changes.keys() | RESUMABLE_OPTIONS[command]

    assert is_manifest_accepted(command)
    accepted_changes = [
        name for name, value in changes.items() if is_manifest_accepted(command, **{name: value})
    ]
    assert accepted_changes == []
    shutil.copytree("a/prior", "moved")
    assert is_manifest_accepted(command, prior="moved")
