"""Derivation of a model's preprocessing from a timm config or a transformers image processor."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from physpatch.config import ResizeMode
from physpatch.imaging.conversion import to_tensor
from physpatch.models.preprocessing import Normalization, Preprocessing, Size

# No model input has this aspect ratio, so a stretch can be distinguished from a crop.
PROBE_SIZE = 256, 179
MAX_SCALE_MISMATCH = 0.01  # Between the two axes of a resize that preserves the aspect ratio.
MAX_PIXEL_ERROR = 1 / 255  # The mean absolute difference from the processor's output.
TIMM_RESIZE_MODES: dict[str, ResizeMode] = {"center": "crop", "squash": "stretch", "border": "pad"}


def from_timm_config(
    config: dict[str, Any], size: Size | None = None
) -> tuple[Preprocessing, Normalization]:
    """Return the evaluation transform of a timm model.

    Args:
        config: The model's `pretrained_cfg`.
        size: An input size that overrides the one in `config`.
    """
    import timm

    overrides = {"input_size": (3, size[1], size[0])} if size else {}
    data_config = timm.data.resolve_data_config(overrides, config)
    _, height, width = data_config["input_size"]
    crop_pct = data_config["crop_pct"]
    mode = TIMM_RESIZE_MODES[data_config["crop_mode"]]
    mean = data_config["mean"]
    preprocessing = Preprocessing(
        size=(width, height),
        resize_size=(int(width / crop_pct), int(height / crop_pct)),
        mode=mode,
        resample=Image.Resampling[data_config["interpolation"].upper()],
        pad_color=tuple(round(255 * value) if mode == "pad" else 0 for value in mean),
    )
    return preprocessing, Normalization(mean, data_config["std"])


def from_image_processor(processor: Any) -> tuple[Preprocessing, Normalization] | None:
    """Measure the transform of a transformers image processor on probe images.

    Its configuration is not parsed, because each processor class interprets it differently.

    Returns:
        None if `processor` does more than resize, crop and normalise.
    """

    def process_image(image: Image.Image) -> Tensor:
        pixel_values: Tensor = processor(image, return_tensors="pt").pixel_values[0]
        return pixel_values

    normalization = measure_normalization(process_image)

    # The probe's red channel is the column index and its green channel is the row index, so their
    # slopes in the output are the inverse scale factors of the resize.
    rows, columns = np.indices(PROBE_SIZE[::-1], np.uint8)
    probe = Image.fromarray(np.dstack([columns, rows, columns]))
    pixels = 255 * (process_image(probe) * normalization.std + normalization.mean)
    slope_x = _fit_slope(pixels[0].mean(0))
    slope_y = _fit_slope(pixels[1].mean(1))
    resize_width = round(PROBE_SIZE[0] / slope_x)
    resize_height = round(PROBE_SIZE[1] / slope_y)
    preserves_aspect_ratio = abs(slope_x / slope_y - 1) < MAX_SCALE_MISMATCH
    preprocessing = Preprocessing(
        size=(pixels.shape[2], pixels.shape[1]),
        resize_size=(resize_height if preserves_aspect_ratio else resize_width, resize_height),
        mode="crop" if preserves_aspect_ratio else "stretch",
        resample=Image.Resampling(processor.resample),
        rounding=int,
    )

    # The measurement used a landscape image, so it is validated on a portrait one.
    portrait = probe.transpose(Image.Transpose.ROTATE_90)
    actual = normalization(to_tensor(preprocessing.transform_image(portrait)))[0]
    expected = process_image(portrait)
    if actual.shape != expected.shape:
        return None
    pixel_error = ((actual - expected) * normalization.std).abs().mean()
    return (preprocessing, normalization) if pixel_error < MAX_PIXEL_ERROR else None


def measure_normalization(process_image: Callable[[Image.Image], Tensor]) -> Normalization:
    """Infer the mean, std and channel order from the `(3, H, W)` outputs for uniform images."""
    black, white, red = (
        process_image(Image.new("RGB", PROBE_SIZE, color)).mean((1, 2), dtype=torch.float64)
        for color in ("black", "white", "red")
    )
    std = 1 / (white - black)
    return Normalization((-black * std).tolist(), std.tolist(), bgr=bool(red[2] > black[2]))


def _fit_slope(values: Tensor) -> float:
    """Return the least-squares slope of `values`, without the ends that a resize distorts."""
    interior = values[len(values) // 16 : -len(values) // 16]
    return float(np.polyfit(range(len(interior)), interior, 1)[0])
