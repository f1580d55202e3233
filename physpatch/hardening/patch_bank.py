"""The unconstrained square patches that hardening trains on and is judged by."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align

from physpatch.config import TransformRanges

MIN_PATCH_PX = 8
MAX_PATCH_PX = 64
# A patch from an image is a crop with a uniform centre and a log-uniform side, in fractions of it.
CROP_CENTER_RANGE = 0.3, 0.7
CROP_SIDE_RANGE = 0.15, 0.8
RANDOM_GRID_PX = 4  # A random patch interpolates between this many colours on each axis.

# The patch may be anywhere on the object. The print ranges include an ideal printer, so that the
# patches are at least as strong as any that a user can print.
ADVERSARY_RANGES: dict[str, Any] = {
    "region": (0.3, 0.3, 0.7, 0.7),
    "zoom": (1, 1),
    "ink_black": (0, 0.15),
    "ink_dullness": (0, 1.5),
    "ink_yellow_blue": (0.6, 1.1),
    "glare": (0, 0.05),
}


def compute_patch_px(ranges: TransformRanges, images: Tensor) -> int:
    """Return the side of a patch whose pixels match those of `images` at the mean scale."""
    side_px = round(sum(ranges.scale) / 2 * min(images.shape[2:]))
    return min(max(side_px, MIN_PATCH_PX), MAX_PATCH_PX)


def sample_random_patches(count: int, side_px: int, generator: torch.Generator) -> Tensor:
    """Return `(count, 3, side_px, side_px)` smooth random colours, on the CPU."""
    colors = torch.rand(count, 3, RANDOM_GRID_PX, RANDOM_GRID_PX, generator=generator)
    return F.interpolate(colors, side_px, mode="bilinear")


def sample_image_patches(
    images: Tensor, count: int, side_px: int, generator: torch.Generator
) -> Tensor:
    """Return random crops of `count` random `images`, in float32 on their device.

    Small crops show one part of an object at a high magnification, as natural-looking patches do.
    """
    indices = torch.randint(len(images), (count, 1), generator=generator)
    centers = torch.empty(count, 2).uniform_(*CROP_CENTER_RANGE, generator=generator)
    log_sides = torch.empty(count, 1).uniform_(*map(math.log, CROP_SIDE_RANGE), generator=generator)
    radii = log_sides.exp() / 2
    height, width = images.shape[2:]
    boxes = torch.cat([centers - radii, centers + radii], 1).clamp(0, 1)
    rois = torch.cat([indices, boxes * torch.tensor([width, height, width, height])], 1)
    crops: Tensor = roi_align(images.float(), rois.float().to(images.device), side_px, aligned=True)
    return crops.clamp(0, 1)
