"""The projection of a patch into a photo and into the model's input, and its inverse.

Coordinates have x to the right and y down. (0, 0) is the outer corner of the top left pixel, so
an image spans 0 to its width. Corners are ordered clockwise from the patch's top left.
`photo_sizes` tensors are `(N, 2)` widths and heights, indexed by `TransformParams.photo_index`.
"""

import math

import numpy as np
import torch
from kornia.geometry.conversions import axis_angle_to_rotation_matrix
from torch import Tensor

from physpatch.config import TransformRanges
from physpatch.eot.params import TransformParams
from physpatch.imaging.fiducials import Points
from physpatch.imaging.planar import compute_homography, make_rectangle
from physpatch.models.preprocessing import Size
from physpatch.schemas.records import Pose

# The unit is the photo's short side, which is close to the focal length of a phone's main camera.
FOCAL_LENGTH = 1.0
MIN_DEPTH = 0.2  # This keeps the near end of a very long patch in front of the camera.


def make_corners(width: float, height: float) -> Tensor:
    """Return the `(4, 2)` corners of a rectangle with its top left at the origin."""
    return torch.tensor([[0, 0], [width, 0], [width, height], [0, height]], dtype=torch.float32)


def make_centered_corners(width: float, height: float) -> Tensor:
    """Return the `(4, 2)` corners of a rectangle with its centre at the origin."""
    return make_corners(width, height) - torch.tensor([width / 2, height / 2])


def compute_patch_corners(params: TransformParams, aspect: float, photo_sizes: Tensor) -> Tensor:
    """Return the patch's `(B, 4, 2)` corners in fractions of each zoomed, unmirrored photo.

    A view with a placement uses its measured corners. Any other view projects its pose through a
    pinhole camera.

    Args:
        aspect: The patch's height over its width.
    """
    planar_corners = make_centered_corners(1, aspect) * params.scale[:, None, None]
    # The patch lies in the plane z = 0, so only the first two columns of the rotation apply.
    points = planar_corners @ _compute_rotation_matrices(params)[..., :2].mT
    depth = (1 + points[..., 2:] / FOCAL_LENGTH).clamp_min(MIN_DEPTH)
    sizes = photo_sizes[params.photo_index]
    short_side_fractions = (sizes.amin(1, keepdim=True) / sizes)[:, None]
    center = (params.center + params.offset)[:, None]
    projected_corners = center + points[..., :2] / depth * short_side_fractions
    measured_corners = map_to_zoomed_photo(params.corners, params, photo_sizes)
    return torch.where(measured_corners.isnan(), projected_corners, measured_corners)


def compute_max_extent(ranges: TransformRanges, aspect: float) -> float:
    """Return a bound on the width and height of a patch's corners, in units of the short side."""
    radius = ranges.scale[1] * math.hypot(1, aspect) / 2
    min_depth = 1 - radius * math.sin(math.radians(ranges.tilt_deg[1])) / FOCAL_LENGTH
    return 2 * radius / max(min_depth, MIN_DEPTH)


def _compute_rotation_matrices(params: TransformParams) -> Tensor:
    """Return `(B, 3, 3)` matrices that apply the tilt, then the in-plane rotation."""
    axis_angle = params.tilt_axis_deg.deg2rad()
    zeros = torch.zeros(len(params))
    tilt_axis = torch.stack([axis_angle.cos(), axis_angle.sin(), zeros], 1)
    tilt = tilt_axis * params.tilt_deg.deg2rad()[:, None]
    roll = torch.stack([zeros, zeros, params.rotation_deg.deg2rad()], 1)
    return axis_angle_to_rotation_matrix(roll) @ axis_angle_to_rotation_matrix(tilt)


def compute_zoom_boxes(params: TransformParams, photo_sizes: Tensor) -> Tensor:
    """Return the `(B, 4)` crop of each photo, rounded to whole pixels.

    `params.center` is the fixed point of the zoom, so the patch stays on the same object point.
    """
    sizes = photo_sizes[params.photo_index]
    zoom = params.zoom[:, None]
    top_left = params.center * sizes * (1 - 1 / zoom)
    bottom_right = torch.minimum(top_left + sizes / zoom, sizes)
    return torch.cat([top_left, bottom_right], 1).round()


def map_to_zoomed_photo(points: Tensor, params: TransformParams, photo_sizes: Tensor) -> Tensor:
    """Map `(B, K, 2)` points from fractions of each photo to fractions of its zoom box."""
    top_left, bottom_right = compute_zoom_boxes(params, photo_sizes)[:, None].split(2, 2)
    points_px = points * photo_sizes[params.photo_index, None]
    zoomed_points: Tensor = (points_px - top_left) / (bottom_right - top_left)
    return zoomed_points


def mirror_points(points: Tensor, params: TransformParams) -> Tensor:
    """Flip `(B, K, 2)` fractional points horizontally in the views that are mirrored."""
    flipped = points * torch.tensor([-1, 1]) + torch.tensor([1, 0])
    return flipped.where(params.is_mirrored[:, None, None], points)


def estimate_pose(corners: Points, aspect: float, photo_size: Size) -> Pose:
    """Return the pose that `compute_patch_corners` would project to `(4, 2)` pixel `corners`.

    Args:
        aspect: The patch's height over its width.
    """
    short_side = min(photo_size)
    planar_corners = make_rectangle(1, aspect) - (0.5, aspect / 2)
    homography = compute_homography(planar_corners, corners / short_side)
    center = homography[:2, 2]
    depth_gradient = homography[2, :2]
    # At the patch's centre, the Jacobian is a foreshortening along one axis and then a rotation.
    jacobian = homography[:2, :2] - np.outer(center, depth_gradient)
    left_vectors, (scale, foreshortened_scale), right_vectors = np.linalg.svd(jacobian)
    rotation = left_vectors @ right_vectors
    axis_x, axis_y = right_vectors[0]
    # The SVD leaves the sign of the tilt axis ambiguous, and only the perspective resolves it.
    if depth_gradient @ (-axis_y, axis_x) < 0:
        axis_x, axis_y = -axis_x, -axis_y
    return Pose(
        centre=tuple(center * short_side / photo_size),
        scale=scale,
        rotation_deg=math.degrees(math.atan2(rotation[1, 0], rotation[0, 0])),
        tilt_deg=math.degrees(math.acos(foreshortened_scale / scale)),
        tilt_axis_deg=math.degrees(math.atan2(axis_y, axis_x)) % 360,
    )
