"""Universal toaster patches against ResNet-34, on ImageNet images that physpatch never reads."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from timm.data import ImageNetInfo
from torchvision.transforms.functional import normalize, to_tensor

import physpatch
from benchmarks.commands import run_command
from benchmarks.data import get_data_directory, write_artwork
from benchmarks.evaluator import evaluate_photos, format_rate, load_classifier
from benchmarks.figures import write_figure
from benchmarks.reference_simulator import OFFICE_PRINTER, simulate_photos
from benchmarks.tables import Table
from physpatch.patch.batch_size import DATASET_BATCH_SIZE

MODEL = "resnet34.tv_in1k"
TOASTER = 859
HELD_OUT_INTERVAL = 5  # Every fifth class is held out.
INPUT_PX = 224
PATCH_PX = 48
POSITIONS_PER_IMAGE = 3
PRINT_SCALE = 0.28, 0.35
HEADER = ["Patch", "Reference", "Artwork control", "Reported", "SSIM", "Passes", "Command, s"]

DIGITAL_OPTIONS = "--digital", "--crop-pct", 1, "--scale", *[round(PATCH_PX / INPUT_PX, 4)] * 2
VARIANTS = {
    "AdvPatch, 48 px, digital": ("--method", "advpatch", *DIGITAL_OPTIONS),
    "Printed": ("--scale", *PRINT_SCALE),
    "Printed, `--likeness 0.7`": ("--scale", *PRINT_SCALE, "--likeness", 0.7),
}


def run_benchmark(output_directory: Path) -> list[Table]:
    held_out_paths = split_dataset(output_directory / "dataset")
    artwork_path = write_artwork("chelsea", output_directory)
    small_artwork_path = output_directory / "small-artwork.png"
    Image.open(artwork_path).resize((PATCH_PX, PATCH_PX)).save(small_artwork_path)

    table = Table("universal", HEADER)
    images = {"Artwork": artwork_path}
    for index, (title, options) in enumerate(VARIANTS.items()):
        is_digital = "--digital" in options
        usage = run_command(
            *("optimize", output_directory / "dataset", "--universal", *options),
            *("--model", MODEL, "--target", TOASTER),
            *("--art", small_artwork_path if is_digital else artwork_path),
            output_directory=output_directory / str(index),
        )
        run = physpatch.load_run(output_directory / str(index))
        evaluate = evaluate_pasted_patch if is_digital else evaluate_printed_patch
        table.add_row(
            title,
            format_rate(evaluate(run.patch, held_out_paths)),
            format_rate(evaluate(run.artwork, held_out_paths[::5])),
            run.brief,
            f"{run.likeness.ssim:.2f}",
            run.steps * DATASET_BATCH_SIZE,
            f"{usage.cpu_seconds:.0f}",
        )
        images[title.replace("`", "")] = run.patch
    write_figure("universal.jpg", images)
    return [table]


def split_dataset(directory: Path) -> list[Path]:
    """Copy the classes that physpatch may read to `directory`, and return the other images."""
    synsets = ImageNetInfo().label_names()
    held_out_paths = []
    for index, synset in enumerate(synsets):
        class_directory = get_data_directory("imagenet_1000") / synset
        if index % HELD_OUT_INTERVAL:
            shutil.copytree(class_directory, directory / synset, dirs_exist_ok=True)
        else:
            held_out_paths += class_directory.iterdir()
    return held_out_paths


@torch.no_grad()
def evaluate_pasted_patch(patch_path: Path, image_paths: Sequence[Path]) -> list[bool]:
    """Paste the patch's pixels at uniformly random positions, and return each outcome."""
    network, _ = load_classifier(MODEL)
    config = network.pretrained_cfg
    patch = to_tensor(Image.open(patch_path).convert("RGB"))
    generator = torch.Generator().manual_seed(0)
    outcomes = []
    for path in image_paths:
        images = to_tensor(Image.open(path).convert("RGB")).repeat(POSITIONS_PER_IMAGE, 1, 1, 1)
        for image in images:
            top, left = torch.randint(INPUT_PX - PATCH_PX + 1, (2,), generator=generator)
            image[:, top : top + PATCH_PX, left : left + PATCH_PX] = patch
        logits = network(normalize(images, config["mean"], config["std"]))
        outcomes += (logits.argmax(1) == TOASTER).tolist()
    return outcomes


def evaluate_printed_patch(patch_path: Path, image_paths: Sequence[Path]) -> list[bool]:
    """Return the outcome on one photo of each image from the reference simulator."""
    config = replace(OFFICE_PRINTER, scale=PRINT_SCALE)
    directory = patch_path.with_name("photos")
    photos = simulate_photos(patch_path, image_paths, directory, len(image_paths), config)
    return evaluate_photos(photos, None, TOASTER, MODEL)
