"""Whether a model's crop contains the patch, and how much of the object the patch occludes."""

import math
from collections.abc import Sequence

import torch
from kornia.geometry.linalg import transform_points
from kornia.geometry.transform import get_perspective_transform
from torch import Tensor

from physpatch.eot.geometry import compute_patch_corners, make_corners, mirror_points
from physpatch.eot.params import TransformParams
from physpatch.eot.pipeline import EOTPipeline
from physpatch.eot.renderer import project_corners
from physpatch.errors import UserError, format_option
from physpatch.imaging.artwork import Artwork
from physpatch.models.preprocessing import Preprocessing

VISIBILITY_VIEW_COUNT = 100
VISIBILITY_WIDTH_PX = 64
MIN_EDITABLE_WEIGHT = 0.01  # A pixel counts as editable if mask times alpha exceeds this.
OCCLUSION_WIDTH_PX = 32


def require_visible_patch(
    eot: EOTPipeline, artwork: Artwork, preprocessings: Sequence[Preprocessing]
) -> None:
    """Raise `UserError` if a model's crop excludes every editable pixel in every sampled view."""
    params = eot.sampler.sample(VISIBILITY_VIEW_COUNT, torch.Generator().manual_seed(0))
    artwork = artwork.resize_to_width(VISIBILITY_WIDTH_PX)
    is_editable = (artwork.mask * artwork.alpha)[0, 0] > MIN_EDITABLE_WEIGHT
    for preprocessing in preprocessings:
        geometry = eot.backgrounds.get_geometry(preprocessing)
        corners = project_corners(params, artwork.aspect, geometry)
        points = _project_pixels(is_editable.nonzero(), artwork.size, corners)
        input_sizes = torch.tensor(geometry.input_sizes)[params.photo_index]
        is_visible = ((points > 0) & (points < input_sizes[:, None])).all(2)
        if not is_visible.any():
            raise UserError(
                "The model crops away every editable pixel of the patch, in all "
                f"{VISIBILITY_VIEW_COUNT} sampled views.\nMove {format_option('region')} towards "
                f"the centre, or set {format_option('resize')} if your system does not crop."
            )


def compute_occluded_fractions(
    eot: EOTPipeline, artwork: Artwork, params: TransformParams
) -> Tensor:
    """Return the `(B,)` occluded fraction of the object's box, or NaN with no box."""
    alpha = artwork.cut_out().resize_to_width(OCCLUSION_WIDTH_PX).alpha[0, 0]
    height, width = alpha.shape
    corners = compute_patch_corners(params, artwork.aspect, eot.backgrounds.sizes)
    corners = mirror_points(corners, params)
    pixel_indices = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    points = _project_pixels(pixel_indices, (height, width), corners)
    boxes = eot.locate_objects(params).boxes.clamp(0, 1)
    top_left, bottom_right = boxes[:, None].split(2, 2)
    is_on_object = ((points >= top_left) & (points <= bottom_right)).all(2)
    overlap_fraction: Tensor = (is_on_object * alpha.flatten()).mean(1)
    occluded_area = _compute_polygon_areas(corners) * overlap_fraction
    box_area: Tensor = (bottom_right - top_left).prod(2)[:, 0]
    return (occluded_area / box_area).clamp_max(1)


def compute_object_size(eot: EOTPipeline) -> tuple[float, float] | None:
    """Return the median width and height of the object boxes, in widths of a median-scale patch.

    The result is None if no photo has a box.
    """
    boxes, sizes = eot.backgrounds.boxes, eot.backgrounds.sizes
    box_sizes = (boxes[:, 2:] - boxes[:, :2]) * sizes / sizes.amin(1, keepdim=True)
    width, height = (2 * box_sizes.nanmedian(0).values / sum(eot.ranges.scale)).tolist()
    return None if math.isnan(width) else (round(width, 2), round(height, 2))


def _project_pixels(pixel_indices: Tensor, patch_size: tuple[int, int], corners: Tensor) -> Tensor:
    """Return the `(B, K, 2)` projected centres of patch pixels, in the units of `corners`.

    Args:
        pixel_indices: `(K, 2)` rows and columns.
        patch_size: The patch's height and width.
        corners: `(B, 4, 2)` projected corners of the patch.
    """
    height, width = patch_size
    homographies = get_perspective_transform(
        make_corners(width, height).expand_as(corners), corners
    )
    pixel_centers = pixel_indices.flip(1) + 0.5
    return transform_points(homographies, pixel_centers.expand(len(corners), -1, -1))


def _compute_polygon_areas(corners: Tensor) -> Tensor:
    """Return the `(B,)` areas of `(B, K, 2)` polygons, by the shoelace formula."""
    x, y = corners.unbind(2)
    return (x * y.roll(1, 1) - y * x.roll(1, 1)).sum(1).abs() / 2
