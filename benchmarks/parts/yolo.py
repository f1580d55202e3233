"""Disappearance attacks on YOLO exports, evaluated with ONNX Runtime."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image, ImageOps

import physpatch
from benchmarks.appearance import measure_similarity
from benchmarks.commands import optimize_case
from benchmarks.data import STANDARD_CASES, get_data_directory
from benchmarks.evaluator import PHOTO_COUNT, format_rate
from benchmarks.reference_simulator import OFFICE_PRINTER, simulate_photos
from benchmarks.tables import Table

Array = NDArray[np.float32]

CASE = STANDARD_CASES["A"]
LABEL = "teddy bear"
LABEL_INDEX = 77  # in COCO's 80 classes
PAD_COLOR = 114, 114, 114
CONFIDENCE_THRESHOLD = 0.25
SIMULATOR_CONFIG = replace(OFFICE_PRINTER, scale=(0.3, 0.4))
HEADER = [
    *("Model", "Reference", "Artwork control", "Reported"),
    *("SSIM", "5th percentile", "Command, s"),
]


@dataclass(frozen=True)
class Export:
    """An ONNX file in `models/`, and its input and output conventions.

    Attributes:
        select_scores: Maps one image's output to its candidates' scores for `LABEL`.
        is_yolox: Whether the input is BGR in [0, 255], at the letterbox's top left.
    """

    filename: str
    select_scores: Callable[[Array], Array]
    is_yolox: bool = False


EXPORTS = {
    "YOLO11n, 320 px": Export("yolo11n_320.onnx", lambda output: output[4 + LABEL_INDEX]),
    "YOLOX-Nano, 416 px": Export(
        "yolox_nano.onnx", lambda output: output[:, 4] * output[:, 5 + LABEL_INDEX], is_yolox=True
    ),
    "YOLO26n, 640 px": Export(
        "yolo26n.onnx", lambda output: output[:, 4] * (output[:, 5] == LABEL_INDEX)
    ),
}


def run_benchmark(output_directory: Path) -> list[Table]:
    table = Table("yolo", HEADER)
    for title, export in EXPORTS.items():
        model_path = get_data_directory("models") / export.filename
        options = ["--model", model_path, "--label", LABEL, "--threshold", CONFIDENCE_THRESHOLD]
        run_directory = output_directory / model_path.stem
        usage = optimize_case(CASE, run_directory, *options, "--scale", *SIMULATOR_CONFIG.scale)
        run = physpatch.load_run(run_directory)
        similarity = measure_similarity(run.patch, run.artwork)
        table.add_row(
            title,
            format_rate(evaluate_disappearance(run.patch, export)),
            format_rate(evaluate_disappearance(run.artwork, export)),
            run.brief,
            f"{similarity.ssim:.2f}",
            f"{similarity.ssim_p5:.2f}",
            f"{usage.cpu_seconds:.0f}",
        )
    return [table]


def evaluate_disappearance(patch_path: Path, export: Export) -> list[bool]:
    """Return, for each simulated photo, whether no candidate anywhere in it has `LABEL`."""
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    model_path = get_data_directory("models") / export.filename
    session = onnxruntime.InferenceSession(model_path, session_options)
    (model_input,) = session.get_inputs()
    photo_directory = patch_path.with_name(f"{patch_path.stem} photos")
    photos = simulate_photos(
        patch_path, CASE.test_photos, photo_directory, PHOTO_COUNT, SIMULATOR_CONFIG
    )
    outcomes = []
    for photo in photos:
        inputs = read_letterbox(photo.path, model_input.shape[3], export)
        (output,) = session.run(None, {model_input.name: inputs})
        outcomes.append(bool(export.select_scores(output[0]).max() < CONFIDENCE_THRESHOLD))
    return outcomes


def read_letterbox(photo_path: Path, side_px: int, export: Export) -> Array:
    """Return the `(1, 3, side_px, side_px)` input of `export`."""
    centering = (0, 0) if export.is_yolox else (0.5, 0.5)
    image = ImageOps.pad(
        Image.open(photo_path), (side_px, side_px), Image.Resampling.BILINEAR, PAD_COLOR, centering
    )
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None]
    return pixels[:, ::-1].copy() if export.is_yolox else pixels / 255
