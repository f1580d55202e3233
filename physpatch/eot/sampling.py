"""Sampling EOT views of a set of backgrounds."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from physpatch.config import DEFAULT_SHIFT, TransformRanges
from physpatch.eot.backgrounds import BackgroundSet
from physpatch.eot.params import TransformParams, map_draws_to_params, sample_draws
from physpatch.eot.placements import PlacementTable
from physpatch.rng import make_generator


class ViewSampler:
    """Draws `TransformParams` from `ranges`, constrained by each photo's box and placement."""

    def __init__(self, backgrounds: BackgroundSet, ranges: TransformRanges) -> None:
        self.backgrounds = backgrounds
        self.ranges = ranges
        placements = [info.placement for info in backgrounds.infos]
        self._placements = PlacementTable(placements) if any(placements) else None
        # Photos of an earlier sticker get half of the training views, whatever their number.
        shows_sticker = torch.tensor(
            [backgrounds.infos[index].shows_sticker for index in backgrounds.renderable_indices]
        ).long()
        self._sampling_weights = 1 / shows_sticker.bincount()[shows_sticker]

    def sample(
        self,
        count: int,
        generator: torch.Generator,
        photo_index: int | Tensor | None = None,
        *,
        quasi_random: bool = False,
    ) -> TransformParams:
        """Return `count` views.

        Args:
            photo_index: The photo of every view, or a `(count,)` tensor with the photo of each.
                The default is random photos.
            quasi_random: Whether to use a Sobol sequence instead of independent draws.
        """
        draws = sample_draws(count, generator, quasi_random=quasi_random)
        if photo_index is None:
            photo_index = self._select_photos(draws[:, 0])
        photo_index = torch.as_tensor(photo_index).expand(count)
        params = map_draws_to_params(draws, self.ranges, photo_index, self.backgrounds.sizes)
        if not self.ranges.region:
            params = self._center_on_objects(params)
        if self._placements is None:
            return params
        return self._placements.apply_placements(params, generator)

    def sample_per_photo(self, total_count: int, min_count: int, seed: int) -> TransformParams:
        """Return equally many quasi-random views of each photo, interleaved by photo.

        The views cycle through `BackgroundSet.renderable_indices`. A photo's sequence of views
        depends only on its content and `seed`.

        Args:
            total_count: The minimum total number of views.
            min_count: The minimum number of views of each photo.
        """
        indices = self.backgrounds.renderable_indices
        count = max(math.ceil(total_count / len(indices)), min_count)
        batches = []
        for index in indices:
            generator = make_generator(seed, self.backgrounds[index].thumbnail_hash)
            batches.append(self.sample(count, generator, index, quasi_random=True))
        interleaved_order = torch.arange(count * len(indices)).view(-1, count).T.flatten()
        return TransformParams.concatenate(batches)[interleaved_order]

    def group_by_photo(self, values: Tensor) -> Tensor:
        """Reshape one value for each view of `sample_per_photo` to `(photos, views)`.

        The rows are the renderable photos, in their input order.
        """
        indices = torch.tensor(self.backgrounds.renderable_indices)
        return values.view(-1, len(indices)).T[indices.argsort()]

    def _select_photos(self, draws: Tensor) -> Tensor:
        """Map `(B,)` uniform values to the indices of renderable photos, by their weights."""
        cumulative_weights = self._sampling_weights.cumsum(0)
        # The factor is below 1 so that the index stays below the number of photos.
        quantiles = (1 - 1e-6) * draws * cumulative_weights[-1]
        positions = torch.searchsorted(cumulative_weights, quantiles, right=True)
        return torch.tensor(self.backgrounds.renderable_indices)[positions]

    def _center_on_objects(self, params: TransformParams) -> TransformParams:
        """Move each patch's centre from around the photo's centre to around its box's centre.

        The random shift is scaled down until the patch fits in the box. A photo with no box is
        left unchanged. A digital patch may be anywhere in the box, or else in the central square.
        """
        top_left, bottom_right = self.backgrounds.boxes[params.photo_index].split(2, 1)
        sizes = self.backgrounds.sizes[params.photo_index]
        short_side_fractions = sizes.amin(1, keepdim=True) / sizes
        box_size = (bottom_right - top_left) / short_side_fractions
        box_center = (top_left + bottom_right) / 2
        max_shift_scale = 1.0
        if self.ranges.digital:
            box_size, box_center = box_size.nan_to_num(1), box_center.nan_to_num(0.5)
            max_shift_scale = math.inf
        max_shift = (box_size - params.scale[:, None]) / 2
        shift_scale = (max_shift / DEFAULT_SHIFT).clamp(0, max_shift_scale)
        center = box_center + (params.center - 0.5) * shift_scale
        return replace(params, center=params.center.where(center.isnan(), center))
