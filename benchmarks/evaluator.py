"""Success rates, measured with timm and SciPy only."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

import timm
import torch
from PIL import Image
from scipy.stats import binomtest
from torch import nn
from torchvision.transforms import Normalize

from benchmarks.data import Case
from benchmarks.reference_simulator import (
    OFFICE_PRINTER,
    SimulatedPhoto,
    SimulatorConfig,
    simulate_photos,
)

RESNET50 = "resnet50.tv_in1k"
RESNET18 = "resnet18.a1_in1k"
PHOTO_COUNT = 100
CONTROL_PHOTO_COUNT = 30


@cache
def load_classifier(name: str) -> tuple[nn.Module, Callable[[Image.Image], torch.Tensor]]:
    """Return a pretrained timm network and its evaluation transform."""
    network = timm.create_model(name, pretrained=True).eval()
    return network, timm.data.create_transform(**timm.data.resolve_model_data_config(network))


def load_normalized_resnet50() -> nn.Module:
    """Return a new ResNet-50 that takes RGB in [0, 1], for the baseline attacks."""
    network = timm.create_model(RESNET50, pretrained=True)
    config = network.pretrained_cfg
    return nn.Sequential(Normalize(config["mean"], config["std"]), network).eval()


@torch.no_grad()
def classify_image(path: Path, model_name: str = RESNET50) -> int:
    network, transform = load_classifier(model_name)
    return int(network(transform(Image.open(path).convert("RGB"))[None]).argmax())


def evaluate_photos(
    photos: Iterable[SimulatedPhoto],
    label: int | None,
    target: int | None,
    model_name: str = RESNET50,
) -> list[bool]:
    """Return whether the attack succeeds on each photo."""
    predictions = [classify_image(photo.path, model_name) for photo in photos]
    if target is None:
        return [prediction != label for prediction in predictions]
    return [prediction == target for prediction in predictions]


def evaluate_patch(
    case: Case,
    patch_path: Path,
    output_directory: Path,
    config: SimulatorConfig = OFFICE_PRINTER,
    model_name: str = RESNET50,
    photo_count: int = PHOTO_COUNT,
) -> list[bool]:
    """Return the outcomes on simulated photos of the patch on the held-out photos."""
    photos = simulate_photos(patch_path, case.test_photos, output_directory, photo_count, config)
    return evaluate_photos(photos, case.label, case.target, model_name)


def evaluate_control(
    case: Case, artwork_path: Path, output_directory: Path, config: SimulatorConfig = OFFICE_PRINTER
) -> list[bool]:
    """Return `evaluate_patch` for the unmodified artwork, on fewer photos."""
    return evaluate_patch(
        case, artwork_path, output_directory, config, photo_count=CONTROL_PHOTO_COUNT
    )


def format_rate(outcomes: Sequence[bool]) -> str:
    """Return the success rate with its 95% Clopper-Pearson interval: '99% [95, 100]'."""
    result = binomtest(sum(outcomes), len(outcomes))
    low, high = result.proportion_ci()
    return f"{result.statistic:.0%} [{100 * low:.0f}, {100 * high:.0f}]"
