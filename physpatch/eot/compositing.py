"""Differentiable alpha compositing of a patch onto images, through a homography and a surface.

Only a window around each patch is warped. Its size follows from the EOT ranges, so it is static.
"""

import math
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from kornia.geometry.linalg import transform_points
from kornia.geometry.transform import get_perspective_transform, remap
from torch import Tensor

from physpatch.config import TransformRanges
from physpatch.eot.camera import (
    KERNEL_RADIUS_SIGMAS,
    BlurKernels,
    blur_images,
    fit_static_size,
    prepare_blur,
)
from physpatch.eot.frames import FrameGeometry
from physpatch.eot.geometry import compute_max_extent, make_centered_corners
from physpatch.eot.params import TransformParams, broadcast_param
from physpatch.eot.surfaces import OUT_OF_BOUNDS_COORDINATE, Surface

# This is the standard deviation of a bilinear filter, which is the blur of an antialiased resize.
BILINEAR_SIGMA_PX = 6**-0.5
MIN_SIGMAS_PER_PATCH = 5  # The prefilter's sigma is at most the patch's long side over this.
EDGE_MARGIN_PX = 2  # This covers the antialiased edge, and the rounding of the window's origin.

PatchSize = tuple[int, int]  # The order is height, width.
Length = TypeVar("Length", float, Tensor)


class WarpTensors(NamedTuple):
    """The inputs of `composite_patch`."""

    prefilter: BlurKernels | None  # for antialiasing and lens blur combined
    homography: Tensor  # (B, 3, 3), from input pixels to patch widths from the patch's centre
    window_x: Tensor  # (B, 1, window width) pixel indices
    window_y: Tensor  # (B, window height, 1) pixel indices
    bend_deg: Tensor  # (B, 2)
    shading: Tensor  # (B, 1, 1, 1)


def prepare_warp(
    corners: Tensor,
    params: TransformParams,
    patch_size: PatchSize,
    geometry: FrameGeometry,
    ranges: TransformRanges,
    surface: Surface,
) -> WarpTensors:
    """Return the warp of a patch to its `(B, 4, 2)` `corners`, which are in input pixels."""
    height, width = patch_size
    edge_lengths = (corners - corners.roll(-1, 1)).norm(dim=2)
    sigmas = _compute_prefilter_sigmas(patch_size, edge_lengths, params.blur_px)
    max_sigma = _compute_max_prefilter_sigma(patch_size, geometry, ranges)

    max_extent_px = compute_max_extent(ranges, height / width) * geometry.short_sides_px[1]
    top_left, bottom_right = corners.amin(1), corners.amax(1)
    extents_px = (bottom_right - top_left).amax(1)
    window_side = fit_static_size(
        math.ceil(_add_window_margin(max_extent_px, ranges.blur_px[1], surface)),
        _add_window_margin(extents_px, params.blur_px, surface),
    )
    center_x, center_y = ((top_left + bottom_right) / 2).unbind(1)
    canvas_width, canvas_height = geometry.canvas_size

    plane_corners = make_centered_corners(1, height / width).expand_as(corners)
    return WarpTensors(
        prefilter=prepare_blur(sigmas, max_sigma),
        homography=get_perspective_transform(corners, plane_corners),
        window_x=_compute_window_indices(center_x, window_side, canvas_width)[:, None, :],
        window_y=_compute_window_indices(center_y, window_side, canvas_height)[:, :, None],
        bend_deg=params.bend_deg,
        shading=broadcast_param(params.shading),
    )


def composite_patch(
    images: Tensor, colors: Tensor, alpha: Tensor, warp: WarpTensors, surface: Surface
) -> Tensor:
    """Warp a patch and composite it over `images`.

    Args:
        images: `(B, 3, H, W)` backgrounds.
        colors: `(B, 3, h, w)` patch colours for each view, not premultiplied.
        alpha: `(1 or B, 1, h, w)` opacity.
    """
    # Premultiplied alpha stops transparent pixels from bleeding into filtered edges.
    texture = torch.cat([colors * alpha, alpha.expand(len(colors), -1, -1, -1)], 1)
    if warp.prefilter is not None:
        # The transparent border lets the patch's edge blur outwards.
        border_px = warp.prefilter.vertical.shape[1] // 2
        texture = blur_images(F.pad(texture, [border_px] * 4), warp.prefilter)

    texture_grid, view_cosines = surface.map_grid(_unproject_window(warp), warp.bend_deg)
    warped = _sample_texture(texture, texture_grid.to(texture), patch_width=colors.shape[3])
    warped_colors, warped_alpha = warped.split([3, 1], 1)
    shading_gain = 1 - warp.shading * (1 - view_cosines[:, None])
    return _blend_over(images.to(texture), warped_colors * shading_gain, warped_alpha, warp)


def _compute_prefilter_sigmas(
    patch_size: PatchSize, edge_lengths: Tensor, blur_px: Tensor
) -> Tensor:
    """Return `(B, 2)` vertical and horizontal sigmas, in pixels of the patch.

    Args:
        edge_lengths: `(B, 4)` projected top, right, bottom and left edges, in input pixels.
        blur_px: `(B,)` sigmas of the lens blur, in input pixels.
    """
    projected_size = torch.minimum(edge_lengths[:, [1, 0]], edge_lengths[:, [3, 2]])
    minification = torch.tensor(patch_size) / projected_size
    # `grid_sample` is itself bilinear, so only the remaining antialiasing variance is added.
    antialias_variances = BILINEAR_SIGMA_PX**2 * (minification.square() - 1).clamp_min(0)
    sigmas = (antialias_variances + (blur_px[:, None] * minification).square()).sqrt()
    return sigmas.clamp_max(max(patch_size) / MIN_SIGMAS_PER_PATCH)


def _compute_max_prefilter_sigma(
    patch_size: PatchSize, geometry: FrameGeometry, ranges: TransformRanges
) -> float:
    """Return about the sigma of the smallest, most tilted and most blurred view in `ranges`."""
    foreshortening = math.cos(math.radians(ranges.tilt_deg[1]))
    min_width_px = ranges.scale[0] * geometry.short_sides_px[0] * foreshortening
    sigma = patch_size[1] / min_width_px * math.hypot(BILINEAR_SIGMA_PX, ranges.blur_px[1])
    return min(sigma, max(patch_size) / MIN_SIGMAS_PER_PATCH)


def _add_window_margin(extent_px: Length, blur_px: Length, surface: Surface) -> Length:
    """Return the side of a window that contains a patch whose corners span `extent_px`."""
    return extent_px + 2 * (
        surface.overhang * extent_px + KERNEL_RADIUS_SIGMAS * blur_px + EDGE_MARGIN_PX
    )


def _compute_window_indices(centers: Tensor, side: int, canvas_side: int) -> Tensor:
    """Return `(B, side)` consecutive pixel indices around `centers`, within the canvas."""
    side = min(side, canvas_side)
    starts = (centers - side / 2).round().clamp(0, canvas_side - side).long()
    return starts[:, None] + torch.arange(side)


def _unproject_window(warp: WarpTensors) -> Tensor:
    """Return the window's `(B, height, width, 2)` pixel centres in the patch's tangent plane."""
    pixel_centers = torch.stack(torch.broadcast_tensors(warp.window_x, warp.window_y), 3) + 0.5
    points = transform_points(warp.homography, pixel_centers.flatten(1, 2))
    # A pixel near the vanishing line of a tilted patch maps to a huge coordinate.
    return points.view(pixel_centers.shape).clamp(
        -OUT_OF_BOUNDS_COORDINATE, OUT_OF_BOUNDS_COORDINATE
    )


def _sample_texture(texture: Tensor, grid: Tensor, patch_width: int) -> Tensor:
    """Sample the padded `texture` bilinearly.

    Args:
        grid: `(B, H, W, 2)` texture coordinates, in patch widths from the centre.
        patch_width: The width of the patch within `texture`, in pixels.
    """
    texture_height, texture_width = texture.shape[2:]
    x = grid[..., 0] * (2 * patch_width / texture_width)
    y = grid[..., 1] * (2 * patch_width / texture_height)
    return remap(texture, x, y, align_corners=False, normalized_coordinates=True)


def _blend_over(images: Tensor, colors: Tensor, alpha: Tensor, warp: WarpTensors) -> Tensor:
    """Composite the window's premultiplied `colors` over `images`, by the Porter-Duff rule."""
    pixels = images.flatten(2)
    indices = (warp.window_y * images.shape[3] + warp.window_x).flatten(1)
    indices = indices[:, None].expand(-1, 3, -1)
    window = colors.flatten(2) + (1 - alpha.flatten(2)) * pixels.gather(2, indices)
    return pixels.scatter(2, indices, window).view(images.shape)
