"""A dataset with known margins for the toy model, and readers for an attack's output files."""

import csv

import numpy as np
from PIL import Image

from tests.support.images import make_noisy_image

IMAGE_SIZE = (32, 32)
# The true class exceeds the runner-up by 6, 20, 60 and 8 levels. One green image is labelled red.
MEAN_COLORS = {
    "red/margin6": (131, 125, 60),
    "red/margin20": (140, 120, 60),
    "red/margin60": (160, 100, 60),
    "red/mislabelled": (60, 160, 60),
    "2/margin8": (60, 122, 130),
}


def write_margin_dataset(directory):
    """Write the images of `MEAN_COLORS` into class directories, and return `directory`."""
    for seed, (name, color) in enumerate(MEAN_COLORS.items()):
        path = directory / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        make_noisy_image(color, IMAGE_SIZE, seed).save(path)
    return directory


def read_pixels(result, output_name, filename):
    """Return a saved image as `(H, W, 3)` integers from 0 to 255."""
    return np.asarray(Image.open(result.folder / output_name / filename)).astype(int)


def read_delta(result, filename, output_name="adversarial"):
    """Return the saved perturbation as `(H, W, 3)` integers, in 8-bit levels."""
    return read_pixels(result, output_name, filename) - read_pixels(result, "clean", filename)


def read_png_files(result):
    """Return the content of every PNG in the output directory, by relative path."""
    return {
        path.relative_to(result.folder): path.read_bytes() for path in result.folder.rglob("*.png")
    }


def read_csv_rows(directory):
    """Return the rows of `results.csv` without the `seconds` column, which varies."""
    rows = csv.DictReader((directory / "results.csv").read_text().splitlines())
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]
