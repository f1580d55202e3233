"""The standard cases' default patches, on five other printers and phones."""

from pathlib import Path
from statistics import fmean

from benchmarks.commands import optimize_case
from benchmarks.data import STANDARD_CASES
from benchmarks.evaluator import evaluate_patch
from benchmarks.reference_simulator import CMYK_PRINTERS
from benchmarks.tables import Table


def run_benchmark(output_directory: Path) -> list[Table]:
    table = Table("printers", ["Case", *CMYK_PRINTERS])
    for name, case in STANDARD_CASES.items():
        run_directory = output_directory.with_name("patches") / name
        optimize_case(case, run_directory)
        patch_path = run_directory / "patch.png"
        rates = [
            fmean(evaluate_patch(case, patch_path, output_directory / "photos", config))
            for config in CMYK_PRINTERS.values()
        ]
        table.add_row(name, *(f"{rate:.0%}" for rate in rates))
    return [table]
