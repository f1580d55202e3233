"""The paper's comparison: Diff-Phys, no prior, AdvCam and AdvPatch, at one target success rate."""

from dataclasses import replace
from pathlib import Path

from benchmarks.appearance import APPEARANCE_HEADER, format_appearance
from benchmarks.data import DEVELOPMENT_CASES, STANDARD_CASES, write_artwork
from benchmarks.evaluator import RESNET18, evaluate_patch, format_rate
from benchmarks.figures import write_figure
from benchmarks.optimization import prepare_case, write_optimized_patch
from benchmarks.reference_simulator import OFFICE_PRINTER
from benchmarks.tables import Table

CASES = STANDARD_CASES["C"], DEVELOPMENT_CASES["hen"], DEVELOPMENT_CASES["loudspeaker"]
OPTIONS_BY_METHOD = {
    "Diff-Phys": {},
    "No prior": {"prior": "none"},
    "AdvCam": {"method": "advcam"},
    "AdvPatch": {"method": "advpatch"},
}
SCALE = 0.3, 0.42
SIMULATOR_CONFIG = replace(OFFICE_PRINTER, scale=SCALE)
PHOTO_COUNT = 50
HEADER = ["Case", "Method", "Reference", *APPEARANCE_HEADER]


def run_benchmark(output_directory: Path) -> list[Table]:
    table = Table("methods", HEADER)
    figure_rows = []
    for index, case in enumerate(CASES):
        artwork_path = write_artwork(case.artwork, output_directory)
        paths = {"Artwork": artwork_path}
        for method, options in OPTIONS_BY_METHOD.items():
            paths[method] = patch_path = output_directory / f"{index} {method}.png"
            if not patch_path.exists():
                prepared = prepare_case(case, artwork_path, RESNET18, scale=SCALE, **options)
                write_optimized_patch(prepared, patch_path)
            outcomes = evaluate_patch(
                case,
                patch_path,
                output_directory / "photos",
                SIMULATOR_CONFIG,
                RESNET18,
                PHOTO_COUNT,
            )
            appearance = format_appearance(patch_path, artwork_path, case.target)
            table.add_row(case.title, method, format_rate(outcomes), *appearance)
        figure_rows.append(paths)
    write_figure("methods.jpg", *figure_rows)
    return [table]
