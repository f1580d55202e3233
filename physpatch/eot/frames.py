"""The frame behind a patch: a photo's zoom, resize, crop and flip, for a batch of views."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from physpatch.eot.geometry import compute_zoom_boxes
from physpatch.eot.params import TransformParams
from physpatch.models.preprocessing import Preprocessing, Size

BICUBIC_COEFFICIENT = -0.5  # This is Pillow's value, and torch's with antialiasing.


@dataclass(frozen=True)
class FrameGeometry:
    """How one preprocessing maps each of `N` photos to a model's input.

    Attributes:
        photo_sizes: `(N, 2)` widths and heights.
        resized_sizes: `(N, 2)` sizes after the resize.
        crop_origins: `(N, 2)` left and top of the input within the resized photo.
        input_sizes: The input size for each photo.
        canvas_size: The smallest size that contains every input. Views are rendered at this size.
        short_sides_px: The smallest and the largest length of a photo's short side, once resized.
        mean_short_side_px: The mean of that length over the photos.
        max_downscale: The largest number of photo pixels across one input pixel.
    """

    preprocessing: Preprocessing
    photo_sizes: Tensor
    resized_sizes: Tensor
    crop_origins: Tensor
    input_sizes: list[Size]
    canvas_size: Size
    short_sides_px: tuple[float, float]
    mean_short_side_px: float
    max_downscale: float

    @staticmethod
    def from_sizes(photo_sizes: Sequence[Size], preprocessing: Preprocessing) -> "FrameGeometry":
        geometries = [preprocessing.compute_resize_geometry(size) for size in photo_sizes]
        input_sizes = [preprocessing.get_input_size(size) for size in photo_sizes]
        # A stretched photo has a different factor on each axis.
        factors = [
            (resized_size[0] / size[0], resized_size[1] / size[1])
            for size, (resized_size, _) in zip(photo_sizes, geometries, strict=True)
        ]
        short_sides = [
            (min(size) * min(factor), min(size) * max(factor))
            for size, factor in zip(photo_sizes, factors, strict=True)
        ]
        lower_sides, upper_sides = zip(*short_sides, strict=True)
        input_widths, input_heights = zip(*input_sizes, strict=True)
        resized_sizes, crop_origins = torch.tensor(geometries).unbind(1)
        return FrameGeometry(
            preprocessing=preprocessing,
            photo_sizes=torch.tensor(photo_sizes, dtype=torch.float32),
            resized_sizes=resized_sizes,
            crop_origins=crop_origins,
            input_sizes=input_sizes,
            canvas_size=(max(input_widths), max(input_heights)),
            short_sides_px=(min(lower_sides), max(upper_sides)),
            mean_short_side_px=sum(upper_sides) / len(upper_sides),
            max_downscale=1 / min([min(factor) for factor in factors]),
        )

    def map_to_input(self, points: Tensor, photo_index: Tensor) -> Tensor:
        """Map `(B, K, 2)` points from fractions of the photos at `photo_index` to input pixels."""
        return points * self.resized_sizes[photo_index, None] - self.crop_origins[photo_index, None]


class FilterTaps(NamedTuple):
    """A resampling of one axis: each output pixel is a weighted sum of `K` source pixels."""

    indices: Tensor  # (B, output length, K)
    weights: Tensor  # (B, output length, K), all 0 for a pixel outside the resized photo


class FrameTensors(NamedTuple):
    """The inputs of `render_frames`."""

    photo_index: Tensor  # (B,)
    rows: FilterTaps
    columns: FilterTaps
    pad_color: Tensor | None  # (B, 3, 1, 1), or None for black


def prepare_frames(params: TransformParams, geometry: FrameGeometry) -> FrameTensors:
    """Return the filters that crop each view's zoom box, and resize it as Pillow would."""
    preprocessing = geometry.preprocessing
    is_bilinear = preprocessing.resample == Image.Resampling.BILINEAR
    tap_count = math.ceil((2 if is_bilinear else 4) * max(geometry.max_downscale, 1))
    zoom_boxes = compute_zoom_boxes(params, geometry.photo_sizes)
    resized_sizes = geometry.resized_sizes[params.photo_index]
    crop_origins = geometry.crop_origins[params.photo_index]

    def compute_axis_taps(axis: int) -> FilterTaps:
        resized_length = resized_sizes[:, axis, None]
        positions = crop_origins[:, axis, None] + torch.arange(geometry.canvas_size[axis]) + 0.5
        if axis == 0:
            positions = torch.where(
                params.is_mirrored[:, None], resized_length - positions, positions
            )
        start, end = zoom_boxes[:, axis, None], zoom_boxes[:, axis + 2, None]
        return _compute_taps(positions, resized_length, start, end, tap_count, is_bilinear)

    pad_color = None
    if any(preprocessing.pad_color):
        pad_color = torch.tensor(preprocessing.pad_color).view(3, 1, 1) / 255
        pad_color = pad_color.expand(len(params), 3, 1, 1)
    return FrameTensors(params.photo_index, compute_axis_taps(1), compute_axis_taps(0), pad_color)


def render_frames(photos: Tensor, frames: FrameTensors) -> Tensor:
    """Return `(B, 3, H, W)` frames in [0, 1].

    Args:
        photos: `(N, height, width, 3)` uint8, or float in [0, 1].
    """
    selected = photos.index_select(0, frames.photo_index)
    max_value = 1 if selected.is_floating_point() else 255
    rows = _resample_rows(selected.float(), frames.rows)
    columns = _resample_rows(rows.transpose(1, 2), frames.columns)
    images = (columns.permute(0, 3, 2, 1).contiguous() / max_value).clamp(0, 1)
    if frames.pad_color is None:
        return images
    row_coverage = frames.rows.weights.sum(2)[:, None, :, None]
    column_coverage = frames.columns.weights.sum(2)[:, None, None, :]
    return images + frames.pad_color * (1 - row_coverage * column_coverage)


def _compute_taps(
    positions: Tensor,
    resized_length: Tensor,
    start: Tensor,
    end: Tensor,
    tap_count: int,
    is_bilinear: bool,
) -> FilterTaps:
    """Return the antialiasing filter that resizes the source pixels from `start` to `end`.

    Args:
        positions: `(B, L)` centres of the output pixels, in pixels of the resized photo.
        resized_length: `(B, 1)`, like `start` and `end`.
    """
    scale = (end - start) / resized_length
    centers = (start + positions * scale)[..., None]
    indices = (centers - (tap_count - 1) / 2).floor() + torch.arange(tap_count)
    distances = (indices + 0.5 - centers).abs() / scale.clamp_min(1)[..., None]
    weights = (1 - distances).clamp_min(0) if is_bilinear else _evaluate_cubic(distances)
    is_in_source = (indices >= start[..., None]) & (indices < end[..., None])
    is_in_photo = (positions > 0) & (positions < resized_length)
    is_used = is_in_source & is_in_photo[..., None]
    weights = weights * is_used
    weights = weights / weights.sum(2, keepdim=True).clamp_min(1e-6)
    return FilterTaps((indices * is_used).long(), weights)


def _evaluate_cubic(distances: Tensor) -> Tensor:
    """Return Keys' cubic convolution kernel at non-negative `distances`."""
    a = BICUBIC_COEFFICIENT
    inner = ((a + 2) * distances - (a + 3)) * distances.square() + 1
    outer = a * (distances - 1) * (distances - 2).square()
    return torch.where(distances < 1, inner, outer * (distances < 2))


def _resample_rows(images: Tensor, taps: FilterTaps) -> Tensor:
    """Resample the second axis of `(B, height, width, 3)` images, each with its own filter."""
    batch_size, height, width, channel_count = images.shape
    first_rows = height * torch.arange(batch_size, device=images.device)
    # `embedding_bag` is a fused gather and weighted sum, here over the rows of all the images.
    rows = F.embedding_bag(
        (taps.indices + first_rows[:, None, None]).flatten(0, 1),
        images.reshape(batch_size * height, width * channel_count),
        per_sample_weights=taps.weights.flatten(0, 1),
        mode="sum",
    )
    return rows.view(batch_size, -1, width, channel_count)
