"""Run the benchmarks, and write their tables into docs/benchmarks.md."""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib import import_module
from pathlib import Path

from benchmarks.tables import DOCS_DIRECTORY, describe_environment, replace_table

# Modules of `benchmarks.parts`, each with `run_benchmark(output_directory)`. The slowest come
# first, so that the processes finish together.
PART_NAMES = (
    "art_comparison",
    "universal",
    "hardening",
    "intervals",
    "audits",
    "size_search",
    "patches",
    "seeds",
    "printers",
    "methods",
    "hardened_audit",
    "yolo",
    "dataset_scaling",
    "defences",
    "detector",
    "digital_attacks",
    "mpa",
    "calibration",
    "real_prints",
)


def run_part(name: str, output_directory: Path) -> dict[str, str]:
    """Run one part, and return the Markdown of each of its tables, by table name."""
    start_time = time.perf_counter()
    part_directory = output_directory / name
    part_directory.mkdir(parents=True, exist_ok=True)
    tables = import_module(f"benchmarks.parts.{name}").run_benchmark(part_directory)
    print(f"{name} finished in {(time.perf_counter() - start_time) / 60:.0f} minutes.", flush=True)
    caption = describe_environment()
    return {table.name: f"{table.to_markdown()}\n*{caption}*\n" for table in tables}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("output_directory", type=Path, help="for the runs and simulated photos")
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PART_NAMES)}")
    parser.add_argument("--jobs", type=int, default=2, help="single-threaded processes; default: 2")
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - set(PART_NAMES):
        parser.error(f"unknown part {min(unknown_parts)!r}; choose from {', '.join(PART_NAMES)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    page = DOCS_DIRECTORY / "benchmarks.md"
    os.environ["OMP_NUM_THREADS"] = "1"
    failed_parts = []
    with ProcessPoolExecutor(arguments.jobs, max_tasks_per_child=1) as executor:
        futures = {
            executor.submit(run_part, name, arguments.output_directory.resolve()): name
            for name in arguments.parts or PART_NAMES
        }
        for future in as_completed(futures):
            if error := future.exception():
                print(f"{futures[future]} failed: {error!r}\n{error.__cause__}", flush=True)
                failed_parts.append(futures[future])
                continue
            for table_name, markdown in future.result().items():
                text = replace_table(page.read_text("utf-8"), table_name, markdown)
                page.write_text(text, "utf-8")
    if failed_parts:
        raise SystemExit(f"The tables of these parts are unchanged: {', '.join(failed_parts)}.")
