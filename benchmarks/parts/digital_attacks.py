"""PGD's speed against torchattacks, and Diff-PGD against diffusion purification."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torchvision.models import resnet18
from torchvision.transforms import Normalize

import physpatch
from benchmarks.data import get_data_directory
from benchmarks.tables import Table

EPSILON = 8 / 255
STEP_SIZE = 1 / 255
STEP_COUNT = 10
CALL_COUNT = 3  # The construction and the first call's gradient check are divided among these.
MIN_ROUND_COUNT = 2
MIN_CASE_SECONDS = 5
DIFF_PGD_IMAGE_COUNT = 8

AttackFactory = Callable[[], Callable[[Tensor, Tensor], Tensor]]


def run_benchmark(output_directory: Path) -> list[Table]:
    return [measure_pgd(), measure_diff_pgd(output_directory / "diff-pgd")]


def measure_pgd() -> Table:
    header = ["Model", "Batch", "torchattacks, s", "physpatch, s", "Speed-up", "With construction"]
    table = Table("pgd", header)
    table.summary = (
        f"CPU seconds for one call of {STEP_COUNT} steps, without early stopping. The last column "
        f"is the speed-up over construction and {CALL_COUNT} calls, with the gradient check."
    )
    for name, model, side_px, batch_size in iter_pgd_cases():
        table.add_row(
            name, f"{batch_size} x {side_px} px", *compare_pgd(model, side_px, batch_size)
        )
    return table


def iter_pgd_cases() -> Iterator[tuple[str, nn.Module, int, int]]:
    """Yield each name, model, image side and batch size. The 32 px models are untrained."""
    torch.manual_seed(0)
    small_cnn = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, 10)),
    )
    cifar_resnet = resnet18(num_classes=10)
    cifar_resnet.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    cifar_resnet.maxpool = nn.Identity()
    for name, model in ("Two-layer CNN", small_cnn), ("CIFAR ResNet-18", cifar_resnet):
        for batch_size in 8, 128:
            yield name, model.eval(), 32, batch_size
    for name in "resnet18.a1_in1k", "resnet50.tv_in1k":
        normalize = Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        yield (
            name,
            nn.Sequential(normalize, timm.create_model(name, pretrained=True)).eval(),
            224,
            8,
        )


def compare_pgd(model: nn.Module, side_px: int, batch_size: int) -> list[str]:
    """Alternate the two implementations, and return the cells for their minimum CPU times."""
    import torchattacks

    images = torch.rand(batch_size, 3, side_px, side_px)
    with torch.no_grad():
        labels = model(images).argmax(1)
    factories = [
        partial(torchattacks.PGD, model, EPSILON, STEP_SIZE, STEP_COUNT, random_start=False),
        partial(physpatch.PGD, model, EPSILON, step_size=STEP_SIZE, steps=STEP_COUNT),
    ]
    rounds = []
    start_time = time.process_time()
    while len(rounds) < MIN_ROUND_COUNT or time.process_time() - start_time < MIN_CASE_SECONDS:
        rounds.append([measure_calls(factory, images, labels) for factory in factories])
    (baseline_first, baseline_later), (first, later) = torch.tensor(rounds).amin(0).tolist()
    later_count = CALL_COUNT - 1
    total_speedup = (baseline_first + later_count * baseline_later) / (first + later_count * later)
    return [
        f"{baseline_later:.3g}",
        f"{later:.3g}",
        f"{baseline_later / later:.2f}",
        f"{total_speedup:.2f}",
    ]


def measure_calls(create_attack: AttackFactory, images: Tensor, labels: Tensor) -> list[float]:
    """Return the CPU seconds of the construction with the first call, and of the second call."""
    start_time = time.process_time()
    attack = create_attack()
    attack(images, labels)
    middle_time = time.process_time()
    attack(images, labels)
    return [middle_time - start_time, time.process_time() - middle_time]


def measure_diff_pgd(directory: Path) -> Table:
    comparison = physpatch.compare(
        get_data_directory("imagenet"),
        out=directory,
        attacks=["pgd", "diff-pgd"],
        defences=["none", "sdedit"],
        transfer=["none"],
        curves=False,
        limit=DIFF_PGD_IMAGE_COUNT,
    )
    table = Table("diff_pgd", ["Attack", "No defence", "Purified", "Seconds for each image"])
    for row in comparison.rows:
        rates = [f"{cell.brief} of {cell.n}" for cell in row.cells]
        table.add_row(row.name, *rates, f"{row.seconds_per_image:.1f}")
    accuracies = [f"{cell.brief} of {cell.n}" for cell in comparison.clean_accuracy]
    table.add_row("Control: clean accuracy", *accuracies, "")
    return table
