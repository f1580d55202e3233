"""Running a network's early layers only on a region of interest (ROI) around the patch."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from physpatch.eot.params import TransformParams
from physpatch.eot.pipeline import EOTPipeline
from physpatch.eot.renderer import project_corners, project_points
from physpatch.models.base import Model
from physpatch.models.preprocessing import Preprocessing
from physpatch.models.roi.base import WINDOW_ALIGNMENT_PX, RoiForward, RoiWindow
from physpatch.models.roi.registry import find_roi_candidates
from physpatch.patch.config import RoiConfig

log = logging.getLogger(__name__)

COSINE_EPSILON = 1e-30  # PyTorch's default of 1e-8 exceeds the norm of some valid gradients.


@dataclass(frozen=True)
class PatchRoi:
    """One model's ROI forward pass, with a window that contains the patch in any view."""

    roi_forward: RoiForward
    eot: EOTPipeline
    window_size: tuple[int, int]  # height and width, in pixels

    def restrict_to_views(self, views: TransformParams) -> AbstractContextManager[None]:
        """Return a context in which the model's next forward pass, on `views`, uses the ROI."""
        preprocessing = self.roi_forward.model.preprocessing
        windows = compute_windows(self.eot, views, self.window_size, preprocessing)
        batch_activations = []
        for index, window in enumerate(windows):
            activations = self.roi_forward.get_cached_activations(window)
            if activations is None:
                clean_image = self.eot.render(None, views[index : index + 1], preprocessing)
                activations = self.roi_forward.cache_activations(window, clean_image)
            batch_activations.append(activations)
        return self.roi_forward.restrict_to_windows(batch_activations)


def select_roi(
    model: Model[Any],
    eot: EOTPipeline,
    aspect: float,
    compute_patch_gradient: Callable[[PatchRoi | None], Tensor],
    config: RoiConfig,
) -> PatchRoi | None:
    """Return the cheapest ROI forward pass that approximates the full gradient, if there is one.

    Args:
        aspect: The patch's height divided by its width.
        compute_patch_gradient: Returns a gradient with the given ROI, or for None on full frames.
    """
    window_size = compute_window_size(eot, aspect, model.preprocessing, config)
    if window_size is None:
        return None
    candidates_by_kind = find_roi_candidates(model)
    if not any(candidates_by_kind.values()):
        return None
    full_gradient = compute_patch_gradient(None).flatten()
    intervals = pairwise(config.compute_fraction_bounds)
    for (upper, lower), (kind, candidates) in product(intervals, candidates_by_kind.items()):
        in_interval = [
            candidate for candidate in candidates if lower < candidate.compute_fraction <= upper
        ]
        for candidate in in_interval[: config.max_candidates]:
            roi = PatchRoi(candidate, eot, window_size)
            try:
                gradient = compute_patch_gradient(roi).flatten()
            except RuntimeError:  # A skip connection bypasses this exit layer.
                continue
            cosine = float(torch.cosine_similarity(gradient, full_gradient, 0, COSINE_EPSILON))
            log.debug(
                "%s: %s ROI over %.2f of the computation has gradient cosine similarity %.2f.",
                model.name,
                kind,
                candidate.compute_fraction,
                cosine,
            )
            if cosine >= config.min_cosine_similarity:
                return roi
            break
    return None


def compute_window_size(
    eot: EOTPipeline, aspect: float, preprocessing: Preprocessing, config: RoiConfig
) -> tuple[int, int] | None:
    """Return the window's height and width in pixels, or None if it would save too little."""
    min_scale, max_scale = eot.ranges.scale
    mean_width_px = eot.compute_apparent_width([preprocessing])
    max_width_px = mean_width_px * 2 * max_scale / (min_scale + max_scale)
    canvas_sizes = [preprocessing.get_canvas_size(info.size) for info in eot.backgrounds.infos]
    canvas_width, canvas_height = map(min, zip(*canvas_sizes, strict=True))

    def compute_side_px(patch_side: float, other_patch_side: float, canvas_px: int) -> int:
        """Return one side of the window, from the patch's sides in units of its width."""
        rotated_side = patch_side + (config.window_scale - 1) * other_patch_side
        side_px = max_width_px * rotated_side + config.padding_px
        cell_count = min(math.ceil(side_px / WINDOW_ALIGNMENT_PX), canvas_px // WINDOW_ALIGNMENT_PX)
        return cell_count * WINDOW_ALIGNMENT_PX

    height = compute_side_px(aspect, 1, canvas_height)
    width = compute_side_px(1, aspect, canvas_width)
    max_area = config.max_area_fraction * (canvas_width * canvas_height)
    return (height, width) if 0 < height * width < max_area else None


def compute_windows(
    eot: EOTPipeline,
    views: TransformParams,
    window_size: tuple[int, int],
    preprocessing: Preprocessing,
) -> list[RoiWindow]:
    """Return an aligned window around each view's centre.

    The patch's offset is ignored, so that all views of one clean frame share a cache entry.
    """
    geometry = eot.backgrounds.get_geometry(preprocessing)
    view_centers = project_points(views.center[:, None], views, geometry)[:, 0]
    placement_centers = project_corners(views, 1, geometry).mean(1)
    centers = torch.where(views.has_placement[:, None], placement_centers, view_centers)
    photo_sizes = [eot.backgrounds.infos[index].size for index in views.photo_index.tolist()]
    canvas_offsets = torch.tensor([preprocessing.get_canvas_offset(size) for size in photo_sizes])
    canvas_sizes = torch.tensor([preprocessing.get_canvas_size(size) for size in photo_sizes])

    height, width = window_size
    sides = torch.tensor([width, height])
    cells = ((centers + canvas_offsets - sides / 2) / WINDOW_ALIGNMENT_PX).round().long()
    max_cells = (canvas_sizes - sides) // WINDOW_ALIGNMENT_PX
    origins = cells.clamp(torch.zeros_like(max_cells), max_cells) * WINDOW_ALIGNMENT_PX
    return [
        RoiWindow(frame_id=noise_seed, top=top, left=left, height=height, width=width)
        for noise_seed, (left, top) in zip(views.noise_seed.tolist(), origins.tolist(), strict=True)
    ]
