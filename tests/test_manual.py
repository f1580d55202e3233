"""The manual's `sh` and `python` examples run, with tiny networks, and its links resolve."""

import re
import runpy
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from skimage import data
from torch import nn

import physpatch
from physpatch.diffusion.prior import make_prior
from physpatch.imaging.conversion import to_tensor
from physpatch.models import loading
from physpatch.models.preprocessing import Preprocessing
from physpatch.patch import methods
from physpatch.printing.marker import Marker
from physpatch.runs.attacks import runner
from tests.support.networks import make_tiny_unet
from tests.support.paths import REPOSITORY_ROOT
from tests.support.photo_simulator import (
    TILTED_CORNERS,
    load_cat_image,
    make_square_corners,
    render_pdf_page,
    simulate_photo,
    simulate_printer,
)

PAGES = sorted(
    page
    for pattern in ("*.md", "backgrounds/README.md", "calibration/README.md", "docs/*.md")
    for page in REPOSITORY_ROOT.glob(pattern)
)
ESPRESSO_CLASS = 967
EXAMPLE_PATTERN = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
OUTPUT_PATH_PATTERN = re.compile(r'(?:--out |out=")([\w./-]+)')
LINK_PATTERN = re.compile(r"\]\((?!https://)([^)#]*)#?([^)]*)\)")
PAGES_WITH_EXAMPLES = [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text("utf-8"))]


def get_page_id(page):
    return page.relative_to(REPOSITORY_ROOT).as_posix()


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory with the input files that the examples name."""
    coffee = Image.fromarray(data.coffee())
    cat = load_cat_image()
    chart = render_pdf_page(physpatch.print_chart(out=tmp_path_factory.mktemp("chart") / "a.pdf"))
    marker_corners = make_square_corners((300, 200), 60)
    images = {
        "cat.png": cat,
        "car.jpg": coffee,
        "rust.jpg": cat,
        "door.png": Image.new("L", coffee.size, 255),
        "chart-photos/1.jpg": simulate_photo(
            chart, TILTED_CORNERS, printer=simulate_printer, stops=-0.5
        ),
        "marked/1.jpg": simulate_photo(Marker(60).render_image(), marker_corners, coffee),
    }
    for name in "phone/mug", "plain", "images", "objects/espresso":
        images[f"{name}/1.jpg"] = coffee
    for left in range(0, 120, 20):
        images[f"dataset/espresso/{left}.jpg"] = coffee.crop((left, 0, left + 480, 400))
    for rotation_deg in range(3):
        corners = make_square_corners((300, 200), 110, rotation_deg)
        images[f"shots/{rotation_deg}.jpg"] = simulate_photo(cat, corners, coffee)

    directory = tmp_path_factory.mktemp("examples")
    for name, image in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name)
    return directory


@torch.no_grad()
def make_espresso_classifier():
    """Return a linear 1,000-class network that classifies the coffee photo as espresso."""
    torch.manual_seed(0)
    pooling = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    head = nn.Linear(12, 1000)
    features = pooling(to_tensor(Image.fromarray(data.coffee())))[0]
    head.weight[ESPRESSO_CLASS] += 4 * (features - features.mean())
    head.bias[ESPRESSO_CLASS] += 0.5
    return nn.Sequential(pooling, head)


@pytest.fixture
def tiny_networks(monkeypatch):
    """Replaces every pretrained classifier, prior and feature network."""
    from diffusers import DDPMScheduler

    resolve_model_spec = loading.resolve_model_spec

    def resolve_tiny_spec(*arguments):
        spec = resolve_model_spec(*arguments)
        if spec.kind == "code":
            return spec
        preprocessing = Preprocessing((32, 32), (32, 32))
        return replace(spec, preprocessing=preprocessing, build_network=make_espresso_classifier)

    def load_tiny_prior(name, device):
        return make_prior(make_tiny_unet(), DDPMScheduler())

    def load_identity_extractor(name, device):
        return lambda images: [images]

    monkeypatch.setattr(loading, "resolve_model_spec", resolve_tiny_spec)
    for module in methods, runner:
        monkeypatch.setattr(module, "load_prior", load_tiny_prior)
        monkeypatch.setattr(module, "load_feature_extractor", load_identity_extractor)


@pytest.mark.usefixtures("tiny_networks", "minimal_schedule")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=get_page_id)
def test_examples_succeed_and_write_outputs(
    run_cli, example_directory, page, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for entry in example_directory.iterdir():
        Path(entry.name).symlink_to(entry)
    text = page.read_text("utf-8")
    if not re.search("physpatch[. ]capture", text):
        physpatch.capture("phone/mug", out="backgrounds/mug")

    namespace = {}
    for language, code in EXAMPLE_PATTERN.findall(text):
        if language == "python":
            exec(code, namespace)
        else:
            for line in code.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                result = run_cli(*arguments)
                assert (program, result.exit_code) == ("physpatch", 0), result.stderr
        for output_path in OUTPUT_PATH_PATTERN.findall(code):
            assert Path(output_path).exists()


@pytest.mark.usefixtures("tiny_networks", "minimal_schedule")
def test_custom_transform_and_loss_script_saves_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", str(tmp_path)])
    runpy.run_path(str(REPOSITORY_ROOT / "docs/custom_transform_and_loss.py"))
    assert any("custom transform" in note for note in physpatch.load_run(tmp_path).notes)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    for relative_path, anchor in LINK_PATTERN.findall(page.read_text("utf-8")):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)


def test_ci_script_runs_readme_test_command():
    readme = (REPOSITORY_ROOT / "README.md").read_text("utf-8")
    (command,) = re.findall(r"^python3 .*pytest$", readme, re.MULTILINE)
    assert command in (REPOSITORY_ROOT / ".ci/run").read_text("utf-8")
