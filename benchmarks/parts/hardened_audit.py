"""The manual's workflow on a fine-tuned ResNet-18: `audit`, `harden`, then `audit --baseline`."""

import json
import shutil
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

import physpatch
from benchmarks.commands import run_command
from benchmarks.data import get_data_directory, list_scene_photos
from benchmarks.evaluator import RESNET18
from benchmarks.parts.audits import format_area
from benchmarks.tables import Table
from physpatch.schemas.audits import BaselineResult
from physpatch.schemas.hardening import RESULTS_FILENAME, HardeningResult

INPUT_PX = 112
DEVELOPMENT_SCENES = "backpack", "can", "clock", "teddy", "vase"  # These were used for tuning.
FINE_TUNING_EPOCHS = 40
HEADER = ["Object", "Area before", "Area after", "Ratio", "Change"]


def run_benchmark(output_directory: Path) -> list[Table]:
    train, validation, objects = split_scenes(output_directory)
    original_weights = output_directory / "original.safetensors"
    if not original_weights.exists():
        save_file(fine_tune_resnet(train).state_dict(), original_weights)
    classes_path = output_directory / "classes.txt"
    classes_path.write_text("\n".join(ImageFolder(train).classes))
    model_options = "--model", RESNET18, "--input-size", INPUT_PX, "--classes", classes_path

    before, hardened, after = (output_directory / name for name in ("before", "hardened", "after"))
    original_options = *model_options, "--weights", original_weights
    run_command("audit", objects, *original_options, output_directory=before)
    usage = run_command(
        "harden", train, "--validation", validation, *original_options, output_directory=hardened
    )
    hardened_options = *model_options, "--weights", hardened / "model.safetensors"
    run_command("audit", objects, *hardened_options, "--baseline", before, output_directory=after)

    table = Table("hardened_audit", HEADER)
    for result in physpatch.load_audit(after).objects:
        baseline = result.baseline
        areas = map(format_area, (baseline.area, result.area))
        table.add_row(result.name, *areas, format_ratio(baseline), baseline.change)
    hardening = HardeningResult.model_validate(
        json.loads((hardened / RESULTS_FILENAME).read_text()) | {"folder": hardened}
    )
    table.summary = (
        f"`harden` takes {usage.cpu_seconds / 60:.0f} minutes. Its own attack needs "
        f"{hardening.area_before.summary} of the image before, and {hardening.area_after.summary} "
        f"after. The validation accuracy is {hardening.accuracy_before.brief} before, and "
        f"{hardening.accuracy_after.brief} after."
    )
    return [table]


def format_ratio(baseline: BaselineResult) -> str:
    if baseline.area_ratio_interval is None:
        return "-"
    low, high = baseline.area_ratio_interval
    return f"{baseline.area_ratio:.2f} [{low:.2f}, {high:.2f}]"


def split_scenes(directory: Path) -> tuple[Path, Path, Path]:
    """Write the datasets and the audit's objects. Each scene's last photo is for validation."""
    train, validation, objects = (directory / name for name in ("train", "validation", "objects"))
    for scene in (path.name for path in get_data_directory("scenes").iterdir()):
        photos = list_scene_photos(scene)
        subsets = {train: photos[:-1], validation: photos[-1:]}
        if scene not in DEVELOPMENT_SCENES:
            subsets[objects] = photos
        for root, subset in subsets.items():
            (root / scene).mkdir(parents=True, exist_ok=True)
            for photo in subset:
                shutil.copy(photo, root / scene)
    return train, validation, objects


def fine_tune_resnet(train: Path) -> nn.Module:
    torch.manual_seed(0)
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(INPUT_PX, scale=(0.5, 1)),
            transforms.ToTensor(),
            transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )
    dataset = ImageFolder(train, transform)
    network = timm.create_model(RESNET18, pretrained=True, num_classes=len(dataset.classes))
    optimizer = torch.optim.AdamW(network.parameters(), 5e-4)
    loader = torch.utils.data.DataLoader(dataset, 16, shuffle=True, drop_last=True)
    for _ in range(FINE_TUNING_EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(network(images), labels).backward()
            optimizer.step()
    return network.eval()
