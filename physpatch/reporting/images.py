"""Images for the reports: bounding boxes, amplified perturbations and per-pixel norm maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from physpatch.config import Norm, Region
from physpatch.io.images import read_image
from physpatch.reporting.tables import format_distortion
from physpatch.schemas.attacks import AttackResult, Comparison, ImageResult
from physpatch.schemas.records import Detection

THUMBNAIL_PX = 240
DETECTION_IMAGE_PX = 480
MAX_DRAWN_DETECTIONS = 12
BOX_LINE_WIDTH_PX = 3
LABEL_SIZE_FRACTION = 1 / 18  # The font size, relative to the image's long side.
OBJECT_BOX_COLOR = "#19e05a"
OTHER_BOX_COLOR = "#ffc400"

ATTACK_GALLERY_ROWS = 8
COMPARISON_GALLERY_ROWS = 3
GAIN_PERCENTILE = 98  # Nonzero differences up to this percentile are shown without clipping.
MIN_DRAWN_DELTA = 1e-3
# Later norms are drawn on top, so the sparsest is visible where a pixel's channels differ in norm.
NORM_COLORS: dict[Norm, str] = {"linf": "#9ecae1", "l2": "#f5a623", "l1": "#c2185b"}


@dataclass(frozen=True)
class ExampleView:
    """One EOT view, as a report shows it.

    Attributes:
        image: The first model's input, with any detections drawn on it.
        predictions: One line of text for each model.
        success: Whether the objective is met.
        is_wrong: Whether the view is misclassified, regardless of the target.
        clean: For a detector, the same view without the patch.
    """

    image: Image.Image
    predictions: list[str]
    success: bool
    is_wrong: bool
    clean: "ExampleView | None" = None


@dataclass(frozen=True)
class Tile:
    image: Image.Image
    caption: str


Gallery = list[tuple[str, list[Tile]]]  # Each row is an input's file name and its tiles.


def draw_object_box(photo: Image.Image, box: Region | None) -> Image.Image:
    """Return a thumbnail of `photo` with `box`, whose coordinates are fractions of the photo."""
    thumbnail = _make_thumbnail(photo, THUMBNAIL_PX)
    if box is None:
        return thumbnail
    return _draw_boxes(thumbnail, [box], colors=OBJECT_BOX_COLOR)


def draw_detections(image: Image.Image, detections: Sequence[Detection], label: int) -> Image.Image:
    """Return a thumbnail of `image` with labelled boxes.

    Args:
        image: An RGB image.
        detections: Boxes as fractions of `image`, in descending order of confidence.
        label: The object's class index. Its boxes have priority and a distinct colour.
    """
    thumbnail = _make_thumbnail(image, DETECTION_IMAGE_PX)
    if not detections:
        return thumbnail
    by_priority = sorted(detections, key=lambda detection: detection.index != label)
    draw_order = by_priority[:MAX_DRAWN_DETECTIONS][::-1]
    return _draw_boxes(
        thumbnail,
        [detection.box for detection in draw_order],
        labels=[detection.name for detection in draw_order],
        colors=[
            OBJECT_BOX_COLOR if detection.index == label else OTHER_BOX_COLOR
            for detection in draw_order
        ],
        fill_labels=True,
        font=_find_label_font(),
        font_size=max(round(LABEL_SIZE_FRACTION * max(thumbnail.size)), 1),
    )


def draw_norm_map(deltas: Mapping[Norm, Tensor]) -> Image.Image:
    """Colour each perturbed pixel by its norm on white, given a `(3, H, W)` delta for each norm."""
    height, width = next(iter(deltas.values())).shape[1:]
    image = Image.new("RGB", (width, height), "white")
    for norm, color in NORM_COLORS.items():
        if norm in deltas:
            is_perturbed = (deltas[norm].abs() > MIN_DRAWN_DELTA).any(0)
            image.paste(color, mask=Image.fromarray(is_perturbed.numpy()))
    return image


def build_attack_gallery(result: AttackResult) -> Gallery:
    """Return the clean image, outputs and perturbations of the first attacked inputs."""
    gallery = []
    for record in _list_attacked_images(result)[:ATTACK_GALLERY_ROWS]:
        clean_tile = _read_clean_tile(result, record)
        tiles = [clean_tile]
        for name, output in record.outputs.items():
            image = read_image(result.folder / name / record.file)
            tiles.append(Tile(image, f"{name}: {output.answer.summary}"))
            if name != "styled":
                tiles.append(_build_difference_tile(image, clean_tile.image))
        if record.shares:
            norm_map = read_image(result.folder / "norms" / record.file)
            tiles.append(Tile(norm_map, _describe_norms(record)))
        gallery.append((record.file, tiles))
    return gallery


def build_comparison_gallery(comparison: Comparison, results: Sequence[AttackResult]) -> Gallery:
    """Return every attack's output and perturbation for the first attacked inputs."""
    gallery = []
    for record in _list_attacked_images(results[0])[:COMPARISON_GALLERY_ROWS]:
        clean_tile = _read_clean_tile(results[0], record)
        tiles = [clean_tile]
        for row in comparison.rows:
            image = read_image(comparison.folder / row.folder / record.file)
            difference = _build_difference_tile(image, clean_tile.image)
            tiles.append(Tile(image, row.title))
            tiles.append(Tile(difference.image, f"{row.title}: {difference.caption}"))
        gallery.append((record.file, tiles))
    return gallery


def _make_thumbnail(image: Image.Image, max_side_px: int) -> Image.Image:
    thumbnail = image.copy()
    thumbnail.thumbnail((max_side_px, max_side_px))
    return thumbnail


def _draw_boxes(image: Image.Image, boxes: Sequence[Region], **style: Any) -> Image.Image:
    """Draw boxes given as fractions of `image`. `style` is passed to `draw_bounding_boxes`."""
    # Importing torchvision is slow, and evaluating a classifier draws no boxes.
    from torchvision.transforms.functional import pil_to_tensor, to_pil_image
    from torchvision.utils import draw_bounding_boxes

    # Clamping keeps the label of a box that extends beyond the image visible.
    max_coordinates = torch.tensor(image.size * 2) - 1
    pixel_boxes = (torch.tensor(boxes).clamp(0, 1) * max_coordinates).round()
    # torchvision rejects a box with a negative width or height.
    pixel_boxes[:, 2:] = torch.maximum(pixel_boxes[:, 2:], pixel_boxes[:, :2])
    pixels = pil_to_tensor(image.convert("RGB"))
    annotated: Image.Image = to_pil_image(
        draw_bounding_boxes(pixels, pixel_boxes, width=BOX_LINE_WIDTH_PX, **style)
    )
    return annotated


def _find_label_font() -> str:
    """Return the path of matplotlib's bundled font. torchvision's default font has a fixed size."""
    import matplotlib

    return str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def _list_attacked_images(result: AttackResult) -> list[ImageResult]:
    return [record for record in result.images if record.status == "attacked"]


def _read_clean_tile(result: AttackResult, record: ImageResult) -> Tile:
    return Tile(read_image(result.folder / "clean" / record.file), f"clean: {record.clean.summary}")


def _build_difference_tile(image: Image.Image, clean_image: Image.Image) -> Tile:
    """Return `image - clean_image` with an integer gain, offset so that zero is mid-grey."""
    delta = np.asarray(image).astype(int) - np.asarray(clean_image)
    magnitudes = np.abs(delta[delta != 0])
    gain = 1
    if magnitudes.size:
        gain = max(int(127 / np.percentile(magnitudes, GAIN_PERCENTILE)), 1)
    pixels = (128 + gain * delta).clip(0, 255).astype(np.uint8)
    return Tile(Image.fromarray(pixels), f"perturbation, gain {gain}")


def _describe_norms(record: ImageResult) -> str:
    """Return each norm of the whole perturbation, and of the component assigned to that norm."""
    total_norms = record.outputs["adversarial"].distortion
    return "; ".join(
        f"{norm} {format_distortion(total_norms[norm], norm, digits=3)} "
        f"(component {format_distortion(component_norm, norm, digits=3)})"
        for norm, component_norm in record.shares.items()
    )
