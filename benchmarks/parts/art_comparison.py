"""Time to 90% success on the reference simulator, against ART's `AdversarialPatchPyTorch`."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import TypeAdapter
from torchvision.transforms.functional import center_crop, to_pil_image, to_tensor

import physpatch
from benchmarks.appearance import measure_similarity
from benchmarks.data import RANDOM_CASES, Case
from benchmarks.evaluator import (
    PHOTO_COUNT,
    RESNET50,
    classify_image,
    load_normalized_resnet50,
)
from benchmarks.optimization import prepare_case, write_optimized_patch
from benchmarks.parts.size_search import search_case_size
from benchmarks.reference_simulator import OFFICE_PRINTER, simulate_photos
from benchmarks.tables import Table

HEADER = ["Case", "Width, mm", "ART: seconds, SSIM, colour error", "physpatch", "Speed-up"]
MAX_FAILURE_COUNT = PHOTO_COUNT // 10
SPEEDUPS = 28, 20, 14, 10, 7, 5, 3  # physpatch's time limit is ART's time over each in turn

ART_MAX_STEPS = 150
ART_EVALUATION_INTERVAL = 10  # steps
ART_BATCH_SIZE = 8
ART_PATCH_PX = 64
RESIZE_PX = 256
INPUT_PX = 224
CLASS_COUNT = 1000
CENTER_RANGE_PX = slice(86, 138)  # within 0.1 of the short side from the centre, as in physpatch


@dataclass(frozen=True)
class AttackTask:
    """What both tools are given. `scale` is the patch's width over the photo's short side."""

    case: Case
    artwork_path: Path
    scale: tuple[float, float]
    directory: Path


@dataclass(frozen=True)
class AttackOutcome:
    seconds: float
    is_successful: bool
    ssim: float
    color_error: float

    def __str__(self) -> str:
        figures = f"{self.seconds:.1f}, {self.ssim:.2f}, {self.color_error:.1f}"
        return figures if self.is_successful else f"{figures} (below 90%)"

    def is_at_least_as_good(self, baseline: "AttackOutcome") -> bool:
        return self.is_successful and self.ssim >= baseline.ssim


@dataclass(frozen=True)
class Comparison:
    """Both tools' results on one case, from one process."""

    width_mm: float
    baseline: AttackOutcome
    outcome: AttackOutcome

    @property
    def speedup(self) -> float:
        """The ratio of the times, or 1 if physpatch did not match the baseline."""
        if not self.outcome.is_at_least_as_good(self.baseline):
            return 1
        return self.baseline.seconds / self.outcome.seconds

    def format_speedup(self) -> str:
        if not self.outcome.is_at_least_as_good(self.baseline):
            return "Missed" if self.baseline.is_successful else "Neither succeeded"
        return f"{self.speedup:.1f}" if self.baseline.is_successful else f"Above {self.speedup:.1f}"


def run_benchmark(output_directory: Path) -> list[Table]:
    table = Table("art_comparison", HEADER)
    results = [load_or_compare_case(name, output_directory) for name in RANDOM_CASES]
    for case, result in zip(RANDOM_CASES.values(), results, strict=True):
        width = f"{result.width_mm:g}"
        table.add_row(case.title, width, result.baseline, result.outcome, result.format_speedup())
    mean = geometric_mean(result.speedup for result in results)
    failure_count = sum(not result.baseline.is_successful for result in results)
    table.summary = (
        f"The geometric mean of these figures is {mean:.1f}. "
        f"ART stayed below 90% in {failure_count} of {len(results)} cases."
    )
    return [table]


def load_or_compare_case(name: str, output_directory: Path) -> Comparison:
    """Compare the tools at the width that the size search finds, unless that is finished."""
    adapter = TypeAdapter(Comparison)
    result_path = output_directory / f"{name}.json"
    if not result_path.exists():
        size_directory = output_directory.with_name("size_search")
        search_case_size(name, size_directory)
        run = physpatch.load_run(size_directory / name)
        task = AttackTask(
            RANDOM_CASES[name], run.artwork, run.settings.transforms.scale, output_directory / name
        )
        task.directory.mkdir(parents=True, exist_ok=True)
        baseline = measure_art(task)
        result = Comparison(run.settings.size_mm, baseline, measure_physpatch(task, baseline))
        result_path.write_bytes(adapter.dump_json(result))
    return adapter.validate_json(result_path.read_bytes())


def measure_art(task: AttackTask) -> AttackOutcome:
    """Return the first of ART's patches that reaches 90%, or else its last one."""
    patch_path = task.directory / "art-patch.png"
    for seconds, patch in generate_art_patches(task):
        patch.save(patch_path)
        outcome = evaluate_outcome(task, patch_path, seconds)
        if outcome.is_successful:
            break
    return outcome


def measure_physpatch(task: AttackTask, baseline: AttackOutcome) -> AttackOutcome:
    """Return the result at the shortest time limit that matches `baseline`, or at the longest."""
    prepared = prepare_case(task.case, task.artwork_path, RESNET50, scale=task.scale)
    for speedup in SPEEDUPS:
        patch_path = task.directory / f"speedup {speedup}.png"
        result = write_optimized_patch(prepared, patch_path, baseline.seconds / speedup)
        outcome = evaluate_outcome(task, patch_path, result.total_seconds)
        if outcome.is_at_least_as_good(baseline):
            break
    return outcome


def evaluate_outcome(task: AttackTask, patch_path: Path, seconds: float) -> AttackOutcome:
    """Simulate photos of the patch, and stop early once 90% success is impossible."""
    config = replace(OFFICE_PRINTER, scale=task.scale)
    photo_directory = task.directory / "photos"
    photos = simulate_photos(
        patch_path, task.case.test_photos, photo_directory, PHOTO_COUNT, config
    )
    failure_count = 0
    for photo in photos:
        failure_count += classify_image(photo.path) != task.case.target
        if failure_count > MAX_FAILURE_COUNT:
            break
    is_successful = failure_count <= MAX_FAILURE_COUNT
    similarity = measure_similarity(patch_path, task.artwork_path)
    return AttackOutcome(seconds, is_successful, similarity.ssim, similarity.color_error)


def generate_art_patches(task: AttackTask) -> Iterator[tuple[float, Image.Image]]:
    """Yield the optimisation time and the patch after every `ART_EVALUATION_INTERVAL` steps."""
    from art.attacks.evasion import AdversarialPatchPyTorch
    from art.estimators.classification import PyTorchClassifier

    np.random.seed(0)
    torch.manual_seed(0)
    network = load_normalized_resnet50().requires_grad_(False)
    input_shape = 3, INPUT_PX, INPUT_PX
    loss = torch.nn.CrossEntropyLoss()
    attack = AdversarialPatchPyTorch(
        PyTorchClassifier(network, loss, input_shape, CLASS_COUNT, clip_values=(0, 1)),
        rotation_max=15,
        scale_min=task.scale[0] * RESIZE_PX / INPUT_PX,
        scale_max=task.scale[1] * RESIZE_PX / INPUT_PX,
        learning_rate=0.03,
        patch_shape=(3, ART_PATCH_PX, ART_PATCH_PX),
        patch_type="square",
    )
    attack.use_logits = True  # `generate` would set this, and the loop below bypasses it
    artwork = Image.open(task.artwork_path).convert("RGB").resize((ART_PATCH_PX, ART_PATCH_PX))
    attack.reset_patch(to_tensor(artwork).numpy())

    images = torch.stack([read_model_input(path) for path in task.case.training_photos])
    targets = torch.eye(CLASS_COUNT)[[task.case.target] * ART_BATCH_SIZE]
    placement_mask = torch.zeros(ART_BATCH_SIZE, INPUT_PX, INPUT_PX, dtype=torch.bool)
    placement_mask[:, CENTER_RANGE_PX, CENTER_RANGE_PX] = True
    # The warm-up pass is not timed, and neither is that of physpatch.
    network(images[[0] * ART_BATCH_SIZE].requires_grad_()).sum().backward()

    seconds = 0.0
    for _ in range(ART_MAX_STEPS // ART_EVALUATION_INTERVAL):
        start_time = time.perf_counter()
        for _ in range(ART_EVALUATION_INTERVAL):
            attack._optimizer.zero_grad()  # ART 1.20.1 never clears the patch's gradient
            batch = images[torch.randint(len(images), (ART_BATCH_SIZE,))]
            attack._train_step(batch, targets, placement_mask.clone())
        seconds += time.perf_counter() - start_time
        yield seconds, to_pil_image((255 * attack._patch.detach().clamp(0, 1)).round().byte())


def read_model_input(path: Path) -> torch.Tensor:
    resized = ImageOps.fit(Image.open(path), (RESIZE_PX, RESIZE_PX))
    return center_crop(to_tensor(resized), [INPUT_PX, INPUT_PX])
