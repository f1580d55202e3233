"""A disappearance attack on DETR, evaluated by transformers' own object-detection pipeline."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torchvision.ops import box_iou

import physpatch
from benchmarks.appearance import measure_similarity
from benchmarks.commands import optimize_case
from benchmarks.data import STANDARD_CASES
from benchmarks.evaluator import PHOTO_COUNT, format_rate
from benchmarks.reference_simulator import OFFICE_PRINTER, simulate_photos
from benchmarks.tables import Table

MODEL_NAME = "facebook/detr-resnet-50"
CASE = STANDARD_CASES["A"]
LABEL = "teddy bear"
SHORT_SIDE_PX = 320
CONFIDENCE_THRESHOLD = 0.5
SIMULATOR_CONFIG = replace(OFFICE_PRINTER, scale=(0.3, 0.4))
HEADER = ["Reference", "Artwork control", "Reported", "SSIM", "Command, s", "GB"]


def run_benchmark(output_directory: Path) -> list[Table]:
    options = ["--model", MODEL_NAME, "--input-size", SHORT_SIDE_PX, "--label", LABEL]
    run_directory = output_directory / "run"
    usage = optimize_case(CASE, run_directory, *options, "--scale", *SIMULATOR_CONFIG.scale)
    run = physpatch.load_run(run_directory)
    ssim = measure_similarity(run.patch, run.artwork).ssim
    table = Table("detector", HEADER)
    table.add_row(
        format_rate(evaluate_disappearance(run.patch, output_directory / "patch photos")),
        format_rate(evaluate_disappearance(run.artwork, output_directory / "artwork photos")),
        run.brief,
        f"{ssim:.2f}",
        f"{usage.cpu_seconds:.0f}",
        f"{usage.peak_memory_gb:.1f}",
    )
    return [table]


def evaluate_disappearance(patch_path: Path, photo_directory: Path) -> list[bool]:
    """Return, for each simulated photo, whether no box of `LABEL` overlaps the object."""
    (background_path,) = CASE.test_photos
    size = SIMULATOR_CONFIG.side_px, SIMULATOR_CONFIG.side_px
    clean_photo = ImageOps.cover(Image.open(background_path), size, Image.Resampling.LANCZOS)
    object_box = detect_boxes(clean_photo)[:1]
    if not len(object_box):
        raise RuntimeError(f"{MODEL_NAME} detects no {LABEL} in the clean {background_path}.")
    photos = simulate_photos(
        patch_path, [background_path], photo_directory, PHOTO_COUNT, SIMULATOR_CONFIG
    )
    return [not box_iou(detect_boxes(Image.open(photo.path)), object_box).any() for photo in photos]


def detect_boxes(photo: Image.Image) -> torch.Tensor:
    """Return the `(N, 4)` boxes of `LABEL`, in order of decreasing confidence."""
    detections = load_pipeline()(photo, threshold=CONFIDENCE_THRESHOLD)
    detections.sort(key=lambda detection: detection["score"], reverse=True)
    boxes = [
        list(detection["box"].values()) for detection in detections if detection["label"] == LABEL
    ]
    return torch.tensor(boxes, dtype=torch.float32).view(-1, 4)


@cache
def load_pipeline() -> Any:
    from transformers import AutoImageProcessor, pipeline

    size = {"shortest_edge": SHORT_SIDE_PX, "longest_edge": 1333}
    processor = AutoImageProcessor.from_pretrained(MODEL_NAME, size=size)
    return pipeline("object-detection", MODEL_NAME, image_processor=processor, device="cpu")
