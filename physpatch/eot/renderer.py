"""Differentiable rendering of a batch of EOT views, in two parts.

`prepare_views` runs on the CPU, and turns `TransformParams` into tensors with one row for each
view. `forward` runs on the device. It has static shapes, and neither reads from the device nor
writes to it from the host, so one upload can serve several optimisation steps.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from physpatch.config import TransformRanges
from physpatch.eot.camera import (
    BlurKernels,
    CameraTensors,
    SensorTensors,
    blur_images,
    get_noise_table,
    prepare_blur,
    prepare_camera,
    prepare_sensor,
    simulate_camera,
    simulate_sensor,
)
from physpatch.eot.compositing import PatchSize, WarpTensors, composite_patch, prepare_warp
from physpatch.eot.frames import FrameGeometry, FrameTensors, prepare_frames, render_frames
from physpatch.eot.geometry import compute_patch_corners, make_corners, mirror_points
from physpatch.eot.params import TransformParams
from physpatch.eot.printer import PrinterModel, PrintTensors, prepare_print
from physpatch.eot.surfaces import Plane, Surface
from physpatch.schemas.profiles import PrinterProfile

PATCH_OVERSAMPLING = 2  # Finer detail in a patch would not reach the model's input.


class PatchTensors(NamedTuple):
    """The transformations of the patch in each view."""

    ink: PrintTensors
    camera: CameraTensors
    warp: WarpTensors


class ViewTensors(NamedTuple):
    """A batch of views. The first axis of every tensor is the view."""

    frames: FrameTensors
    lens_blur: BlurKernels | None
    patch: PatchTensors | None  # None for clean views
    sensor: SensorTensors


class PatchRenderer(nn.Module):
    """Renders views: the printer, the camera, compositing onto the photo, then the sensor.

    Args:
        profile: The printer's measured colour response, if it is known.
        surface: The surface under the patch. The default is a plane.
    """

    noise_table: Tensor

    def __init__(
        self,
        ranges: TransformRanges,
        profile: PrinterProfile | None = None,
        surface: Surface | None = None,
    ) -> None:
        super().__init__()
        self.ranges = ranges
        self.printer = PrinterModel(profile)
        self.surface = surface or Plane()
        self.register_buffer("noise_table", get_noise_table(), persistent=False)

    def compute_apparent_width(self, geometry: FrameGeometry) -> float:
        """Return the width of a median-scale patch, in input pixels."""
        return sum(self.ranges.scale) / 2 * geometry.mean_short_side_px

    def compute_render_width(self, geometry: FrameGeometry) -> int:
        """Return the width, in pixels, to which a patch can be downscaled before rendering."""
        apparent_width = self.compute_apparent_width(geometry)
        if self.ranges.digital:  # A patch of this width is pasted without resampling.
            return max(round(apparent_width), 1)
        return math.ceil(PATCH_OVERSAMPLING * apparent_width)

    def prepare_views(
        self, params: TransformParams, geometry: FrameGeometry, patch_size: PatchSize | None
    ) -> ViewTensors:
        """Return the CPU tensors that render `params` for a patch of `patch_size`, or for none."""
        # A photo with a placement already has the blur that `blur_px` applies to the patch.
        sigmas = params.blur_px.masked_fill(params.has_placement, 0)[:, None].expand(-1, 2)
        return ViewTensors(
            frames=prepare_frames(params, geometry),
            lens_blur=prepare_blur(sigmas, self.ranges.blur_px[1]),
            patch=None if patch_size is None else self._prepare_patch(params, geometry, patch_size),
            sensor=prepare_sensor(params, self.ranges),
        )

    def forward(self, patch: Tensor | None, photos: Tensor, views: ViewTensors) -> Tensor:
        """Return `(B, 3, H, W)` images in [0, 1], differentiable in `patch`.

        Args:
            patch: `(1 or B, 4, h, w)` RGBA in [0, 1], or None for clean views.
            photos: `(N, height, width, 3)` uint8, or float in [0, 1].
            views: The result of `prepare_views`, on the device of `photos`.
        """
        images = blur_images(render_frames(photos, views.frames), views.lens_blur)
        if patch is not None and views.patch is not None:
            colors, alpha = patch.split([3, 1], 1)
            prints = self.printer.simulate_print(colors, views.patch.ink)
            colors = simulate_camera(prints, views.patch.camera)
            images = composite_patch(images, colors, alpha, views.patch.warp, self.surface)
        return simulate_sensor(images, views.sensor, self.noise_table)

    def _prepare_patch(
        self, params: TransformParams, geometry: FrameGeometry, patch_size: PatchSize
    ) -> PatchTensors:
        height, width = patch_size
        corners = project_corners(params, height / width, geometry)
        if self.ranges.digital:
            corners = _snap_to_pixels(corners, params, geometry)
        oversampling = width / self.compute_apparent_width(geometry)
        return PatchTensors(
            ink=prepare_print(params),
            camera=prepare_camera(params, self.ranges, oversampling),
            warp=prepare_warp(corners, params, patch_size, geometry, self.ranges, self.surface),
        )


def project_points(points: Tensor, params: TransformParams, geometry: FrameGeometry) -> Tensor:
    """Map `(B, K, 2)` points from fractions of each zoomed photo to input pixels."""
    return geometry.map_to_input(mirror_points(points, params), params.photo_index)


def project_corners(params: TransformParams, aspect: float, geometry: FrameGeometry) -> Tensor:
    """Return the `(B, 4, 2)` corners in input pixels of a patch with height/width `aspect`."""
    corners = compute_patch_corners(params, aspect, geometry.photo_sizes)
    return project_points(corners, params, geometry)


def _snap_to_pixels(corners: Tensor, params: TransformParams, geometry: FrameGeometry) -> Tensor:
    """Move `(B, 4, 2)` axis-aligned corners to whole pixels inside the input.

    At a fractional position, bilinear sampling would remove a digital patch's finest detail.
    """
    sizes = (corners.amax(1) - corners.amin(1)).round().clamp_min(1)
    max_origins = (torch.tensor(geometry.input_sizes)[params.photo_index] - sizes).clamp_min(0)
    origins = corners.amin(1).round().clamp_min(0).minimum(max_origins)
    return origins[:, None] + make_corners(1, 1) * sizes[:, None]
