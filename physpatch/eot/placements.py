"""Views of photos with a measured placement: jitter around it, and the ranges that it spans."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from kornia.geometry.linalg import transform_points
from kornia.geometry.transform import get_perspective_transform
from numpy.typing import ArrayLike
from torch import Tensor

from physpatch.config import Range
from physpatch.eot.geometry import make_centered_corners
from physpatch.eot.params import TransformParams
from physpatch.schemas.records import Footprint, Placement

# These limit the affine jitter, which is reduced further if it would expose the marker.
SHIFT_JITTER = 0.15  # The unit is the patch's width.
ROTATION_JITTER_DEG = 8
SCALE_JITTER = (0.88, 1.06)
ASPECT_JITTER = 0.08
TILT_JITTER_DEG = 10  # This tilt is equivalent to `ASPECT_JITTER`.
BEND_JITTER_DEG = 10
ZOOM_JITTER = (1, 1.05)  # The zoom is about a random point, and moves the patch with the photo.
EXPOSURE_JITTER = (0.85, 1.15)
BLUR_JITTER = (0.7, 1.15)  # This is a factor on the measured sigma.

# Only this fraction of the clearance is used, because the jitter may also shrink the patch.
USABLE_CLEARANCE_FRACTION = 0.8
# A patch with no clearance is enlarged by this factor, to cover the error of its measured corners.
CORNER_ERROR_SCALE = 1.015

POSE_DRAW_COUNTS = [6, 2, 1, 2]  # for the affine jitter, the zoom's centre, the zoom and the bend
# This fills the rows of the photos that have no footprint, which are never used.
UNIT_FOOTPRINT = Footprint(corners=[(0, 0), (1, 0), (1, 1), (0, 1)], aspect=1)

MIN_SCALE = 0.02
MAX_TILT_DEG = 75


class PlacementTable:
    """The placements of a set of photos, as tensors with one row for each photo."""

    def __init__(self, placements: Sequence[Placement | None]) -> None:
        footprints = [
            (placement and placement.footprint) or UNIT_FOOTPRINT for placement in placements
        ]
        lights = [placement and placement.light for placement in placements]
        self._has_placement = torch.tensor([placement is not None for placement in placements])
        self._has_light = torch.tensor([light is not None for light in lights])
        self._light = torch.tensor([light or (1, 1, 1) for light in lights]).float()
        self._blur_px = torch.tensor(
            [placement.blur_px if placement else 0 for placement in placements]
        )
        self._slack = torch.tensor([footprint.slack for footprint in footprints])
        self._bend_deg = torch.tensor([footprint.bend_deg for footprint in footprints]).float()
        self._patch_corners = torch.stack(
            [make_centered_corners(1, footprint.aspect) for footprint in footprints]
        )
        self._marker_corners = torch.stack(
            [make_centered_corners(*footprint.marker) for footprint in footprints]
        )
        self._homographies = get_perspective_transform(
            self._patch_corners, torch.tensor([footprint.corners for footprint in footprints])
        )

    def apply_placements(
        self, params: TransformParams, generator: torch.Generator
    ) -> TransformParams:
        """Move each view of a photo that has a placement onto it, with random jitter."""
        index = params.photo_index
        has_placement, has_light = self._has_placement[index], self._has_light[index]
        if not has_placement.any():
            return params
        draws = torch.rand(len(params), sum(POSE_DRAW_COUNTS), generator=generator)
        affine_draws, zoom_center, zoom_draws, bend_draws = draws.split(POSE_DRAW_COUNTS, 1)
        # A marker's tilt already accounts for most of the bend, so a small jitter suffices. An
        # earlier sticker has no clearance, so its bend must be matched exactly.
        bend_jitter = _scale_draws(bend_draws, -BEND_JITTER_DEG, BEND_JITTER_DEG)
        params = _replace_where(
            params,
            has_placement,
            corners=self._displace_corners(index, _compute_affine_jitter(affine_draws)),
            center=zoom_center,
            zoom=_scale_draws(zoom_draws[:, 0], *ZOOM_JITTER),
            bend_deg=self._bend_deg[index] + bend_jitter * (self._slack[index, None] > 0),
        )
        if not has_light.any():
            return params
        exposure_draws, blur_draws = torch.rand(2, len(params), generator=generator)
        # The measured illumination includes the photo's exposure, which the full `exposure` range
        # would apply a second time.
        return _replace_where(
            params,
            has_light,
            illumination=self._light[index],
            exposure=_scale_draws(exposure_draws, *EXPOSURE_JITTER),
            blur_px=self._blur_px[index] * _scale_draws(blur_draws, *BLUR_JITTER),
        )

    def _displace_corners(self, photo_index: Tensor, jitter: Tensor) -> Tensor:
        """Return `(B, 4, 2)` corners in photo fractions, after `jitter` in the patch's plane.

        `jitter` is scaled down until the patch still occludes the marker.
        """
        linear, shift = jitter[:, :2], jitter[:, 2:]
        slack = self._slack[photo_index, None, None]
        marker_displacements = self._marker_corners[photo_index] @ linear + shift
        max_displacement = marker_displacements.norm(dim=2).amax(1)[:, None, None]
        jitter_scale = (USABLE_CLEARANCE_FRACTION * slack / max_displacement).clamp_max(1)
        corners = self._patch_corners[photo_index]
        corners = corners + jitter_scale * (corners @ linear + shift)
        corners = torch.where(slack > 0, corners, CORNER_ERROR_SCALE * corners)
        return transform_points(self._homographies[photo_index], corners)


def _scale_draws(draws: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * draws


def _replace_where(params: TransformParams, condition: Tensor, **values: Tensor) -> TransformParams:
    """Return `params` with the fields `values` replaced in the views where `condition` holds."""
    merged_values = {
        name: value.where(condition.view(-1, *[1] * (value.ndim - 1)), getattr(params, name))
        for name, value in values.items()
    }
    return replace(params, **merged_values)


def _compute_affine_jitter(draws: Tensor) -> Tensor:
    """Map `(B, 6)` uniform values to `(B, 3, 2)`: a point moves by `p @ jitter[:2] + jitter[2]`."""
    rotation = _scale_draws(draws[:, 0], -ROTATION_JITTER_DEG, ROTATION_JITTER_DEG).deg2rad()
    scale = _scale_draws(draws[:, 1], *SCALE_JITTER)
    stretch, shear = _scale_draws(draws[:, 2:4], -ASPECT_JITTER / 2, ASPECT_JITTER / 2).unbind(1)
    shift = _scale_draws(draws[:, 4:], -SHIFT_JITTER, SHIFT_JITTER)
    x_row = torch.stack([scale - 1 + stretch, shear + rotation], 1)
    y_row = torch.stack([shear - rotation, scale - 1 - stretch], 1)
    return torch.stack([x_row, y_row, shift], 1)


def compute_pose_ranges(placements: Sequence[Placement]) -> dict[str, Any]:
    """Return the geometric fields of `TransformRanges` that span `placements` and their jitter."""
    scales = np.array([placement.scale for placement in placements])
    center_x, center_y = np.array([placement.centre for placement in placements]).T
    rotations = np.array([placement.rotation_deg for placement in placements])
    tilts = np.array([placement.tilt_deg for placement in placements])
    shifts = SHIFT_JITTER * scales
    left, right = compute_bounding_range(center_x - shifts, center_x + shifts, 0, 1)
    top, bottom = compute_bounding_range(center_y - shifts, center_y + shifts, 0, 1)
    min_scales = scales * ZOOM_JITTER[0] * SCALE_JITTER[0]
    max_scales = scales * ZOOM_JITTER[1] * SCALE_JITTER[1]
    return {
        "scale": compute_bounding_range(min_scales, max_scales, MIN_SCALE, 1),
        "region": (left, top, right, bottom),
        "rotation_deg": compute_bounding_range(
            rotations - ROTATION_JITTER_DEG, rotations + ROTATION_JITTER_DEG, -180, 180
        ),
        "tilt_deg": compute_bounding_range(
            tilts - TILT_JITTER_DEG, tilts + TILT_JITTER_DEG, 0, MAX_TILT_DEG
        ),
    }


def compute_bounding_range(
    lows: ArrayLike, highs: ArrayLike, minimum: float, maximum: float
) -> Range:
    """Return `(min(lows), max(highs))`, clipped to [`minimum`, `maximum`] and rounded."""
    low, high = np.clip([np.min(lows), np.max(highs)], minimum, maximum).round(3).tolist()
    return low, high
