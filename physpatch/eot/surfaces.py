"""The surface under a patch: a plane, or an upright cylinder such as a mug, bottle or pole.

Coordinates are in patch widths from the patch's centre. A view's corners describe the tangent
plane at that centre, and a surface maps each point of the tangent plane to a texture coordinate.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from physpatch.eot.params import SHADING_RANGE
from physpatch.errors import UserError, format_option

OUT_OF_BOUNDS_COORDINATE = 9.0  # This lies outside any patch, so it samples as transparent.


class Surface(Protocol):
    # A patch extends beyond its corners by up to this fraction of their extent, on each side.
    overhang: ClassVar[float]

    def map_grid(self, grid: Tensor, bend_deg: Tensor) -> tuple[Tensor, Tensor]:
        """Map points of the tangent plane to the patch.

        Args:
            grid: `(B, H, W, 2)` points of the tangent plane.
            bend_deg: `(B, 2)` azimuth and elevation of the camera.

        Returns:
            The `(B, H, W, 2)` texture coordinates, and the `(B, H, W)` cosines of the angle
            between the surface normal and the viewing direction.
        """

    def compute_apparent_width(self, width: float) -> float:
        """Return the projected width of a centred strip of the patch that is `width` wide."""


@dataclass(frozen=True)
class Plane:
    overhang: ClassVar[float] = 0

    def map_grid(self, grid: Tensor, bend_deg: Tensor) -> tuple[Tensor, Tensor]:
        return grid, torch.ones_like(grid[..., 0])

    def compute_apparent_width(self, width: float) -> float:
        return width


@dataclass(frozen=True)
class Cylinder:
    """A vertical cylinder, with its `radius` in patch widths."""

    radius: float
    overhang: ClassVar[float] = 0.15

    def map_grid(self, grid: Tensor, bend_deg: Tensor) -> tuple[Tensor, Tensor]:
        azimuth, elevation = bend_deg.deg2rad().T[..., None, None]
        view_sine = grid[..., 0] / self.radius + azimuth.sin()
        view_angle = view_sine.clamp(-1, 1).asin()
        wrap_angle = view_angle - azimuth
        # At a nonzero elevation, each horizontal line of the patch projects to an elliptical arc.
        sagitta = self.radius * (1 - wrap_angle.cos()) * elevation.sin()
        arc_length = (self.radius * wrap_angle).where(view_sine.abs() < 1, OUT_OF_BOUNDS_COORDINATE)
        return torch.stack([arc_length, grid[..., 1] + sagitta], -1), view_angle.cos()

    def compute_apparent_width(self, width: float) -> float:
        return 2 * self.radius * math.sin(min(width / self.radius, math.pi) / 2)


def create_surface(width_mm: float, diameter_mm: float | None) -> Surface:
    """Return a cylinder of `diameter_mm` for a patch of `width_mm`, or a plane for None."""
    if diameter_mm is None:
        return Plane()
    half_circumference_mm = math.pi * diameter_mm / 2
    if width_mm > half_circumference_mm:
        raise UserError(
            f"A sticker {width_mm:g} mm wide spans more than half the circumference of "
            f"{format_option('wrap', f'{diameter_mm:g}mm')}.\n"
            f"That value is the diameter. Use a {format_option('size')} of at most "
            f"{half_circumference_mm:.0f}mm."
        )
    return Cylinder(diameter_mm / 2 / width_mm)


def warp_onto_surface(rgba: Tensor, surface: Surface, bend_deg: tuple[float, float]) -> Tensor:
    """Return a `(1, 4, h, w)` patch as projected from `surface` onto its tangent plane.

    The shading is the midpoint of `SHADING_RANGE`.
    """
    height, width = rgba.shape[2:]
    half_extent = torch.tensor([0.5, height / width / 2])
    identity_grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=False)
    texture_grid, view_cosines = surface.map_grid(
        half_extent * identity_grid, torch.tensor([bend_deg])
    )
    normalized_grid = texture_grid / half_extent
    colors, alpha = rgba.split([3, 1], 1)
    colors = F.grid_sample(colors, normalized_grid, padding_mode="border", align_corners=False)
    alpha = F.grid_sample(alpha, normalized_grid, padding_mode="zeros", align_corners=False)
    shading = sum(SHADING_RANGE) / 2
    return torch.cat([colors * (1 - shading * (1 - view_cosines)), alpha], 1)
