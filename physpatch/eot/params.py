"""The parameters of a batch of EOT views, and their distribution."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from physpatch.config import DEFAULT_SHIFT, RANGE_NAMES, TransformRanges

MAX_BEND_DEG = 20
SHADING_RANGE = (0.05, 0.35)
NOISE_SEED_COUNT = 2**24  # A float32 draw resolves this many distinct values.
# These fields of `TransformRanges` take several draws for each view, and the others take one.
MULTI_DRAW_RANGES = ("region", "cast", "ink_tint")
SINGLE_DRAW_RANGES = [name for name in RANGE_NAMES if name not in MULTI_DRAW_RANGES]


@dataclass(frozen=True)
class TransformParams:
    """The parameters of `B` views, on the CPU.

    An attribute that is not listed is `(B,)`, and is described in `TransformRanges`.

    Attributes:
        photo_index: `(B,)` indices of the backgrounds.
        center: `(B, 2)` x and y of the patch and of the zoom's fixed point, in photo fractions.
        corners: `(B, 4, 2)` patch corners in fractions of the unzoomed photo, for a view with a
            measured placement. They are NaN for any other view.
        offset: `(B, 2)` displacement of the patch from `center`, which leaves the zoom unchanged.
        is_mirrored: `(B,)` horizontal flips, which augment training views but never scored ones.
        bend_deg: `(B, 2)` azimuth and elevation of the camera, for a patch on a cylinder.
        shading: `(B,)` fraction of its light that a cylinder loses at a grazing angle.
        tilt_axis_deg: `(B,)` direction of the tilt axis in the patch's plane.
        cast: `(B, 3)` gain on each channel of the whole image.
        illumination: `(B, 3)` gain on the patch, where a photo of the sticker measured one.
        noise_seed: `(B,)` seeds of the sensor noise.
        ink_tint: `(B, 2)` shift along the red-green and yellow-blue axes.
    """

    photo_index: Tensor
    center: Tensor
    corners: Tensor
    offset: Tensor
    is_mirrored: Tensor
    bend_deg: Tensor
    shading: Tensor
    tilt_axis_deg: Tensor
    cast: Tensor
    illumination: Tensor
    noise_seed: Tensor
    scale: Tensor
    rotation_deg: Tensor
    tilt_deg: Tensor
    zoom: Tensor
    brightness: Tensor
    exposure: Tensor
    ink_black: Tensor
    ink_white: Tensor
    ink_gamma: Tensor
    ink_dullness: Tensor
    ink_red_green: Tensor
    ink_yellow_blue: Tensor
    ink_tint: Tensor
    glare: Tensor
    contrast: Tensor
    sharpening: Tensor
    chroma_blur: Tensor
    blur_px: Tensor
    noise: Tensor

    def __len__(self) -> int:
        return len(self.photo_index)

    def __getitem__(self, index: slice | Tensor) -> "TransformParams":
        return TransformParams(*(getattr(self, field.name)[index] for field in fields(self)))

    @property
    def has_placement(self) -> Tensor:
        """`(B,)` booleans: whether each view's corners come from a measured placement."""
        return ~self.corners[:, 0, 0].isnan()

    @staticmethod
    def concatenate(batches: Sequence["TransformParams"]) -> "TransformParams":
        """Join `batches` along the batch dimension."""
        names = [field.name for field in fields(TransformParams)]
        return TransformParams(
            *(torch.cat([getattr(batch, name) for batch in batches]) for name in names)
        )

    def split(self, batch_size: int) -> list["TransformParams"]:
        """Return consecutive batches of at most `batch_size` views, as `Tensor.split` does."""
        return [self[start : start + batch_size] for start in range(0, len(self), batch_size)]


# This is the dimension of the unit hypercube that is sampled. Changing it, or the order in which
# `map_draws_to_params` consumes its columns, changes every seeded result.
DRAWS_PER_VIEW = len(fields(TransformParams)) + 1


def sample_draws(
    count: int, generator: torch.Generator | None, *, quasi_random: bool = False
) -> Tensor:
    """Return `(count, DRAWS_PER_VIEW)` uniform values, for `map_draws_to_params`.

    Args:
        generator: A generator on any device, or None for the CPU's global one.
        quasi_random: Whether to use a scrambled Sobol sequence, which estimates a rate with less
            variance. Otherwise the views are independent, as a binomial interval assumes.
    """
    if quasi_random:
        seed = int(torch.randint(2**31, (), generator=generator))
        return SobolEngine(DRAWS_PER_VIEW, scramble=True, seed=seed).draw(count)
    if generator is None:
        return torch.rand(count, DRAWS_PER_VIEW)
    return torch.rand(count, DRAWS_PER_VIEW, generator=generator, device=generator.device).cpu()


def make_median_params(ranges: TransformRanges) -> TransformParams:
    """Return one view at the midpoint of every range, but with no zoom, gain or sensor noise."""
    draws = torch.full((1, DRAWS_PER_VIEW), 0.5)
    params = map_draws_to_params(draws, ranges, torch.zeros(1, dtype=torch.long), torch.ones(1, 2))
    return replace(
        params,
        zoom=torch.ones(1),
        brightness=torch.ones(1),
        exposure=torch.ones(1),
        cast=torch.ones(1, 3),
        noise=torch.zeros(1),
    )


def map_draws_to_params(
    draws: Tensor, ranges: TransformRanges, photo_index: Tensor, photo_sizes: Tensor
) -> TransformParams:
    """Map `(B, DRAWS_PER_VIEW)` values in [0, 1] to parameters, by inverse transform sampling.

    Args:
        draws: The first column is not read. It is reserved for selecting the photo.
        photo_index: `(B,)` indices into the `(N, 2)` widths and heights `photo_sizes`.
    """
    count = len(draws)
    columns = iter(draws.unbind(1)[1:])

    def draw_uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * next(columns)

    def draw_uniform_vector(low: float, high: float, length: int) -> Tensor:
        return torch.stack([draw_uniform(low, high) for _ in range(length)], 1)

    if ranges.region:
        left, top, right, bottom = ranges.region
        center = torch.stack([draw_uniform(left, right), draw_uniform(top, bottom)], 1)
    else:
        shift = draw_uniform_vector(-DEFAULT_SHIFT, DEFAULT_SHIFT, 2)
        sizes = photo_sizes[photo_index]
        center = 0.5 + shift * sizes.amin(1, keepdim=True) / sizes
    scalars = {name: draw_uniform(*getattr(ranges, name)) for name in SINGLE_DRAW_RANGES}
    return TransformParams(
        photo_index=photo_index,
        center=center,
        **scalars,
        ink_tint=draw_uniform_vector(*ranges.ink_tint, 2),
        bend_deg=draw_uniform_vector(-MAX_BEND_DEG, MAX_BEND_DEG, 2),
        shading=draw_uniform(*SHADING_RANGE),
        tilt_axis_deg=draw_uniform(0, 360),
        cast=draw_uniform_vector(*ranges.cast, 3),
        noise_seed=draw_uniform(0, NOISE_SEED_COUNT).long(),
        corners=torch.full((count, 4, 2), torch.nan),
        offset=torch.zeros(count, 2),
        is_mirrored=torch.zeros(count, dtype=torch.bool),
        illumination=torch.ones(count, 3),
    )


def broadcast_param(values: Tensor) -> Tensor:
    """Reshape `(B,)` or `(B, C)` values to broadcast over `(B, C, H, W)` images."""
    return values.reshape(len(values), -1, 1, 1)
