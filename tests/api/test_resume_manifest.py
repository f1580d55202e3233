"""An output directory resumes if and only if everything that affects its results is unchanged."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.attacks.registry import ATTACKS
from physpatch.io.jobs import Job
from physpatch.models.ensemble import Ensemble
from physpatch.models.loading import ModelOptions
from physpatch.models.manifest import build_model_manifest, compute_network_fingerprint
from physpatch.runs.attacks.comparison import ComparisonRunner
from physpatch.runs.attacks.dataset import AttackDataset
from tests.support.images import make_noisy_image

# The tests' edits to these sources change the output only for pixel values above 2. No probe image
# has such values, so only the fingerprints can detect the edits.
NETWORK_SOURCE = """
from pathlib import Path
import torch
import eager

class Network(torch.nn.Module):
    def __init__(self, returns_logits):
        super().__init__()
        self.returns_logits = returns_logits
        self.register_buffer("limit", torch.load(Path(__file__).with_name("limit.pt")))

    def forward(self, images):
        from package import lazy
        images = images.clamp(max=min(2, eager.LIMIT, lazy.get_limit(), float(self.limit)))
        return 200 * images.mean((2, 3)) if self.returns_logits else images

def build_classifier():
    return Network(True)

def build_defence():
    return Network(False)
"""
SOURCES = {
    "network.py": NETWORK_SOURCE,
    "eager.py": "LIMIT = 2",
    "package/__init__.py": "",
    "package/lazy.py": "from .constants import LIMIT\ndef get_limit(): return LIMIT",
    "package/constants.py": "LIMIT = 2",
}
BASE_OPTIONS = {
    "model": "code/network.py:build_classifier",
    "input_size": 16,
    "classes": ["red", "green", "blue"],
}
WEIGHTS_OPTIONS = {"model": "test_resnet", "weights": "a/weights.pt", "input_size": 32}
STYLE_OPTIONS = {"method": "advcam", "style": "a/image.png", "features": "local-dir:a/features"}

# Each option maps to the base options that it requires, and to a value that differs from the base.
MODEL_CASES = {
    "model": ({}, ["code/network.py:build_classifier"] * 2),
    "weights": (WEIGHTS_OPTIONS, "b/weights.pt"),
    "normalize": ({}, "imagenet"),
    "bgr": ({}, True),
    "input_size": ({}, 24),
    "classes": ({}, ["green", "red", "blue"]),
    "multi_label": ({}, True),
    "resize": ({}, "pad"),
    "crop_pct": ({}, 0.8),
    "interpolation": ({}, "bicubic"),
    "surrogate": ({}, "code/network.py:build_classifier"),
    "defence": ({"defence": "jpeg"}, "lgs"),
}
MODEL_OPTIONS_TESTED_SEPARATELY = {"threshold", "nms_iou", "device"}
DATASET_CASES = {
    "images": ({}, "b/images"),
    "label": ({}, "green"),
    "target": ({}, "green"),
    "metrics": ({}, ["wasserstein"]),
    "seed": ({}, 1),
}
ATTACK_CASES = DATASET_CASES | {
    "method": ({"method": "mpa"}, "msd"),
    "mask": ({"mask": "a/mask.png"}, "b/mask.png"),
    "style": (STYLE_OPTIONS, "b/image.png"),
    "style_mask": (STYLE_OPTIONS, "a/mask.png"),
    "features": (STYLE_OPTIONS, "local-dir:b/features"),
    "style_steps": (STYLE_OPTIONS, 3),
    "prior": ({"method": "diff-pgd"}, "b/prior"),
    "preset": ({}, "paper"),
    "norm": ({}, "l2"),
    "eps": ({}, "4/255"),
    "steps": ({}, 3),
    "step_size": ({}, "1/255"),
    "early_stop": ({}, False),
    "gradient": ({"method": "diff-pgd"}, "exact"),
    "refresh": ({"method": "diff-pgd"}, 3),
    "ddim_steps": ({"method": "diff-pgd"}, 20),
    "k": ({"method": "diff-pgd"}, 1),
    "purify": ({"method": "diff-pgd"}, False),
    "budgets": ({"method": "mpa"}, {"l2": 0.5}),
    "eps_linf": ({"method": "mpa"}, "4/255"),
    "eps_l2": ({"method": "mpa"}, 0.5),
    "eps_l1": ({"method": "mpa"}, 5),
    "inner_steps": ({"method": "mpa"}, 2),
}
COMPARE_CASES = DATASET_CASES | {
    "attacks": ({"attacks": ["pgd", "mpa"]}, ["mpa", "pgd"]),
    "transfer": ({}, ["code/network.py:build_classifier"]),
    "defences": ({}, ["jpeg"]),
    "eps_linf": ({}, "4/255"),
    "eps_l2": ({}, 0.5),
    "eps_l1": ({}, 5),
    "steps": ({}, 3),
    "preset": ({}, "paper"),
    "curves": ({}, False),
    "limit": ({}, 1),
    "prior": ({"defences": ["sdedit"]}, "b/prior"),
}


class ManifestAcceptedError(Exception):
    """Stops a job after its manifest has been written or validated."""


class Clamp(nn.Module):
    def __init__(self, limit, returns_logits):
        super().__init__()
        self.limit, self.returns_logits = limit, returns_logits

    def forward(self, images):
        images = images.clamp(max=self.limit)
        return 200 * images.mean((2, 3)) if self.returns_logits else images


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, tiny_prior):
    """A project in which `a/` and `b/` contain files with equal names and different content."""
    root = tmp_path_factory.mktemp("template")
    (root / "code/package").mkdir(parents=True)
    for name, source in SOURCES.items():
        (root / "code" / name).write_text(source)
    torch.save(torch.tensor(2.0), root / "code/limit.pt")
    for seed, directory in enumerate([root / "a", root / "b"]):
        (directory / "images").mkdir(parents=True)
        for index, name in enumerate(["images/0.png", "images/1.png", "image.png"]):
            make_noisy_image((140, 120, 60), (16, 16), 3 * seed + index).save(directory / name)
        mask = Image.new("L", (16, 16))
        mask.paste(255, (0, 0, 8 + seed, 16))
        mask.save(directory / "mask.png")
        torch.manual_seed(seed)
        network = timm.create_model("test_resnet", num_classes=3)
        torch.save(network.state_dict(), directory / "weights.pt")
        timm.models._hub.save_for_hf(network, directory / "features", safe_serialization=True)
        shutil.copytree(tiny_prior, directory / "prior")
    weights_file = root / "b/prior/unet/diffusion_pytorch_model.safetensors"
    save_file({key: 0.5 * value for key, value in load_file(weights_file).items()}, weights_file)
    return root


@pytest.fixture(autouse=True)
def project_directory(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "project"))


@pytest.fixture
def is_accepted(monkeypatch):
    """A function that returns whether a command's manifest is accepted, without attacking."""

    def stop_job(*_arguments):
        raise ManifestAcceptedError

    monkeypatch.setattr(Job, "map_chunks", stop_job)
    monkeypatch.setattr(AttackDataset, "prepare_model", lambda _: None)
    monkeypatch.setattr(ComparisonRunner, "estimate_duration", lambda *_: 0)

    def run_command(command, **options):
        defaults = {"images": "a/images", "out": "out", "prior": "a/prior"}
        defaults |= {
            "attack": {"method": "pgd"},
            "compare": {"attacks": ["pgd"], "defences": ["none"]},
        }[command]
        with pytest.raises((ManifestAcceptedError, UserError)) as outcome:
            getattr(physpatch, command)(**BASE_OPTIONS | defaults | options)
        if outcome.type is UserError:
            assert "contains results for different" in str(outcome.value)
        return outcome.type is ManifestAcceptedError

    return run_command


def list_parameters(command):
    return set(inspect.signature(command).parameters) - {"out", "options"}


def test_cases_cover_every_option():
    config_fields = {name for config in ATTACKS for name in config.model_fields}
    assert set(ModelOptions.__annotations__) == {*MODEL_CASES, *MODEL_OPTIONS_TESTED_SEPARATELY}
    assert list_parameters(physpatch.attack) | config_fields <= set(ATTACK_CASES)
    assert list_parameters(physpatch.compare) == set(COMPARE_CASES)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("attack", name) for name in MODEL_CASES | ATTACK_CASES),
        *(("compare", name) for name in MODEL_CASES | COMPARE_CASES),
    ],
)
def test_changed_option_is_rejected_and_unchanged_option_resumes(is_accepted, command, name):
    cases = MODEL_CASES | (ATTACK_CASES if command == "attack" else COMPARE_CASES)
    options, changed_value = cases[name]
    assert is_accepted(command, **options)
    assert not is_accepted(command, **options | {name: changed_value})
    assert is_accepted(command, **options)


def test_omitted_option_is_rejected(is_accepted):
    assert is_accepted("attack", multi_label=True)
    assert not is_accepted("attack")


def test_equivalent_spellings_and_another_device_resume(is_accepted):
    Path("names.txt").write_text("red\ngreen\nblue")
    assert is_accepted("attack", normalize="imagenet")
    statistics = "0.485 0.456 0.406 / 0.229 0.224 0.225"
    options = {"input_size": "16x16", "classes": "names.txt", "normalize": statistics}
    assert is_accepted("attack", bgr=False, multi_label=False, device="cpu:0", **options)


@pytest.mark.parametrize("name", ["threshold", "nms_iou", "future_option"])
def test_manifest_includes_any_other_model_option(name):
    model = physpatch.load_model(**BASE_OPTIONS)
    manifests = [
        build_model_manifest(Ensemble(model.members, model.device, model.options | {name: value}))
        for value in (None, False, 0.25, 0.5)
    ]
    assert manifests[0] == build_model_manifest(model)
    assert len(set(map(json.dumps, manifests))) == 4


@pytest.mark.parametrize("file", ["network.py", "eager.py", "package/constants.py", "limit.pt"])
@pytest.mark.parametrize("option", ["model", "surrogate", "defence", "transfer"])
def test_edited_code_or_weights_are_rejected(is_accepted, option, file):
    shutil.copytree("code", "edited")
    factory = "build_defence" if option == "defence" else "build_classifier"
    options = {option: f"edited/network.py:{factory}"}
    assert is_accepted("compare", **options)
    Path("edited/unrelated.py").write_text("LIMIT = 1")
    assert is_accepted("compare", **options)
    path = Path("edited", file)
    if path.suffix == ".pt":
        torch.save(torch.tensor(3.0), path)
    else:
        path.write_text(path.read_text().replace("= 2", "= 3").replace("min(2", "min(3"))
    assert not is_accepted("compare", **options)


@pytest.mark.parametrize("option", ["model", "surrogate", "defence", "transfer"])
def test_module_with_changed_attribute_is_rejected(is_accepted, option):
    returns_logits = option != "defence"
    assert is_accepted("compare", **{option: Clamp(2, returns_logits)})
    assert is_accepted("compare", **{option: Clamp(2, returns_logits).eval()})
    assert not is_accepted("compare", **{option: Clamp(3, returns_logits)})


def test_new_process_resumes_from_another_working_directory():
    def build_options(root):
        code = f"{root}code/network.py"
        return BASE_OPTIONS | {
            "images": f"{root}a/images",
            "out": f"{root}out",
            "model": f"{code}:build_classifier",
            "surrogate": f"{code}:build_classifier",
            "defence": f"{code}:build_defence",
            "prior": f"{root}a/prior",
            "steps": 1,
        }

    physpatch.attack("diff-pgd", **build_options(""))
    files = [file for file in Path("out").rglob("*.*") if file.is_file()]
    modification_times = [file.stat().st_mtime_ns for file in files]
    script = f"import physpatch; physpatch.attack('diff-pgd', **{build_options('../')})"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-c", script], cwd="b", env=environment, check=True)
    assert [file.stat().st_mtime_ns for file in files] == modification_times
    assert str(Path.cwd()) not in Path("out/.progress/plan.json").read_text()


def test_network_fingerprint_ignores_location_and_unrelated_files():
    shutil.copytree("a/prior", "moved")
    Path("moved/README.md").write_text("notes")
    assert compute_network_fingerprint("moved") == compute_network_fingerprint("a/prior")
    Path("moved/scheduler/scheduler_config.json").write_text("{}")
    assert compute_network_fingerprint("moved") != compute_network_fingerprint("a/prior")
    assert compute_network_fingerprint("owner/name") == "owner/name"
