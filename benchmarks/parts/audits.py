"""Stability of an audit's areas under another seed and with one photo removed."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import physpatch
from benchmarks.commands import run_command
from benchmarks.data import list_scene_photos
from benchmarks.evaluator import PHOTO_COUNT, RESNET18, evaluate_photos, format_rate
from benchmarks.reference_simulator import OFFICE_PRINTER, simulate_photos
from benchmarks.tables import Table

SCENES_BY_CLASS = {"running shoe": "running_shoe", "teddy": "teddy", "teapot": "teapot"}
HEADER = ["Object", "Area", "At 95%", "Reference", "Seed 1", "First photo removed"]


def run_benchmark(output_directory: Path) -> list[Table]:
    all_photos = copy_object_photos(output_directory / "objects", start_index=0)
    fewer_photos = copy_object_photos(output_directory / "fewer objects", start_index=1)
    baseline_directory = output_directory / "baseline"
    usage = run_command(
        "audit", all_photos, "--model", RESNET18, output_directory=baseline_directory
    )
    variants = {"seed 1": [all_photos, "--seed", 1], "photo removed": [fewer_photos]}
    variant_results = []
    for name, arguments in variants.items():
        options = "--model", RESNET18, "--baseline", baseline_directory
        run_command("audit", *arguments, *options, output_directory=output_directory / name)
        audit = physpatch.load_audit(output_directory / name)
        variant_results.append({result.name: result for result in audit.objects})

    table = Table("audits", HEADER)
    for result in physpatch.load_audit(baseline_directory).objects:
        low, high = result.area_interval
        table.add_row(
            result.name,
            f"{format_area(result.area)} [{100 * low:.2g}, {100 * high:.2g}]",
            format_area(result.area_95),
            format_rate(evaluate_run(baseline_directory / result.run, result.name)),
            *(format_comparison(results[result.name]) for results in variant_results),
        )
    minutes_per_object = usage.cpu_seconds / 60 / len(SCENES_BY_CLASS)
    table.summary = f"The first audit takes {minutes_per_object:.1f} minutes for each object."
    return [table]


def copy_object_photos(directory: Path, start_index: int) -> Path:
    """Copy each scene's photos from `start_index` on into its class directory."""
    for class_name, scene in SCENES_BY_CLASS.items():
        (directory / class_name).mkdir(parents=True, exist_ok=True)
        for photo in list_scene_photos(scene)[start_index:]:
            shutil.copy(photo, directory / class_name)
    return directory


def evaluate_run(run_directory: Path, class_name: str) -> list[bool]:
    """Return the reference simulator's outcomes for an object's patch, at the reported area."""
    run = physpatch.load_run(run_directory)
    photos = simulate_photos(
        run.patch,
        list_scene_photos(SCENES_BY_CLASS[class_name]),
        run_directory / "photos",
        PHOTO_COUNT,
        replace(OFFICE_PRINTER, scale=run.settings.transforms.scale),
    )
    return evaluate_photos(photos, run.aim.label.index, None, RESNET18)


def format_area(area: float | None) -> str:
    return "not reached" if area is None else f"{100 * area:.3g}%"


def format_comparison(result: Any) -> str:
    return f"{format_area(result.area)}, {result.baseline.change}"
