"""Accuracy of printer profiles and of patch localisation, on five simulated printers."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.color import deltaE_ciede2000, rgb2lab

import physpatch
from benchmarks.data import SCENE_LABELS, get_data_directory, list_scene_photos, write_artwork
from benchmarks.evaluator import RESNET18
from benchmarks.reference_simulator import (
    CMYK_PRINTERS,
    SimulatedPhoto,
    SimulatorConfig,
    simulate_photos,
    simulate_print,
    to_srgb,
)
from benchmarks.tables import Table

CHART_PHOTO_COUNT = 3
TEST_COLOR_COUNT = 1024
LOCALIZATION_PHOTO_COUNT = 30
MAX_CORNER_ERROR = 0.03  # a fraction of the patch's width
HEADER = ["Printer", "Profile's colour error", "Patch localised", "Largest corner error"]


def run_benchmark(output_directory: Path) -> list[Table]:
    artwork_path = write_artwork("chelsea", output_directory)
    backgrounds = [photo for scene in SCENE_LABELS for photo in list_scene_photos(scene)]
    table = Table("calibration", HEADER)
    for name, config in CMYK_PRINTERS.items():
        directory = output_directory / name
        shutil.rmtree(directory, ignore_errors=True)
        photos = list(
            simulate_photos(
                artwork_path, backgrounds, directory / "patch", LOCALIZATION_PHOTO_COUNT, config
            )
        )
        corner_errors = measure_corner_errors(artwork_path, photos)
        localized_count = sum(error < MAX_CORNER_ERROR for error in corner_errors)
        table.add_row(
            name,
            f"{measure_profile_error(config, backgrounds[:1], directory):.2f}",
            f"{localized_count} of {len(photos)}",
            f"{max(corner_errors):.1%}",
        )
    # `evaluate` rejects a set in which no photo shows the patch, so one such photo comes first.
    clean_paths = [*backgrounds, *sorted(get_data_directory("imagenet").glob("*/*"))]
    _, *detections = localize_patch(artwork_path, [photos[0].path, *clean_paths])
    false_count = sum(corners is not None for corners in detections)
    table.summary = f"It is falsely found in {false_count} of {len(clean_paths)} clean photos."
    return [table]


def measure_profile_error(
    config: SimulatorConfig, backgrounds: list[Path], directory: Path
) -> float:
    """Fit a profile to simulated chart photos. Return its mean CIEDE2000 on random colours."""
    chart_path = physpatch.print_chart(out=directory / "chart.pdf")
    chart_config = replace(config, scale=(0.55, 0.6), max_shift=0.02)
    photos = simulate_photos(
        chart_path, backgrounds, directory / "chart", CHART_PHOTO_COUNT, chart_config
    )
    profile = physpatch.calibrate([photo.path for photo in photos], out=directory / "profile.json")
    shape = 1, TEST_COLOR_COUNT, 3
    colors = Image.fromarray(np.random.default_rng(1).integers(0, 256, shape, np.uint8))
    predicted = Image.open(physpatch.preview(colors, profile=profile, out=directory / "colors.png"))
    reflectance = simulate_print(colors.convert("RGBA"), config)[..., :3]
    expected = to_srgb(reflectance / config.paper_white)
    return float(deltaE_ciede2000(rgb2lab(predicted), rgb2lab(expected)).mean())


def measure_corner_errors(patch_path: Path, photos: list[SimulatedPhoto]) -> list[float]:
    """Return each localised patch's largest corner error, as a fraction of its width."""
    errors = []
    detections = localize_patch(patch_path, [photo.path for photo in photos])
    for photo, corners in zip(photos, detections, strict=True):
        if corners is not None:
            width_px = np.linalg.norm(photo.corners[1] - photo.corners[0])
            errors.append(float(np.linalg.norm(corners - photo.corners, axis=1).max() / width_px))
    return errors


def localize_patch(patch_path: Path, photo_paths: list[Path]) -> list[np.ndarray | None]:
    """Return the `(4, 2)` corners that `evaluate` finds in each photo, or None."""
    evaluation = physpatch.evaluate(photo_paths, sticker=patch_path, label=0, model=RESNET18)
    return [
        np.array(result.sticker.corners) if result.sticker else None for result in evaluation.shots
    ]
