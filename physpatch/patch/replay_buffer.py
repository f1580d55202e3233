"""The EOT views for training steps: fresh views, and prioritised replay of hard examples."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from physpatch.eot.params import TransformParams
from physpatch.eot.sampling import ViewSampler
from physpatch.patch.config import ReplayConfig
from physpatch.rng import make_generator

POSE_FIELDS = "offset", "corners", "scale", "rotation_deg", "tilt_deg"
# Together with the photo, these fields determine the clean frame behind the patch.
FRAME_FIELDS = "center", "zoom", "exposure", "cast", "blur_px", "noise", "noise_seed"
FRAME_SEQUENCE_LENGTH = 256  # Frames repeat after this many, which is more than a schedule uses.


class ReplayBuffer:
    """Stores recent training views, and samples those with low margins more often.

    Args:
        sampler: The EOT distribution.
        frame_seed: The seed of a sequence of reused clean frames, whose activations an ROI forward
            pass caches. With None, every fresh view has a new frame.
    """

    def __init__(self, config: ReplayConfig, sampler: ViewSampler, frame_seed: int | None) -> None:
        self.config = config
        self._sampler = sampler
        self._frames = None
        if frame_seed is not None:
            # A Sobol sequence spreads the few frames that are in use evenly over the photos.
            generator = make_generator(frame_seed)
            self._frames = sampler.sample(FRAME_SEQUENCE_LENGTH, generator, quasi_random=True)
        # These are replaced and never modified in place, so `state_dict` can share them.
        self._views = sampler.sample(1, torch.Generator())[:0]
        self._priorities = torch.zeros(0)

    def __len__(self) -> int:
        return len(self._priorities)

    def sample_batches(
        self, batch_size: int, steps: range, generator: torch.Generator
    ) -> tuple[TransformParams, int]:
        """Return one batch for each of `steps`, concatenated, and its count of leading fresh views.

        Half of each batch is replayed once the buffer holds `min_size` views.
        """
        replay_count = batch_size // 2
        if len(self) < max(self.config.min_size, replay_count * len(steps)):
            replay_count = 0
        fresh_count = batch_size - replay_count
        view_steps = torch.tensor(steps).repeat_interleave(fresh_count)
        fresh_views = self.sample_fresh_views(view_steps, generator)
        if not replay_count:
            return fresh_views, fresh_count
        hard_examples = self.sample_hard_examples(replay_count * len(steps), generator)
        indices = torch.arange(batch_size * len(steps)).split([len(view_steps), len(hard_examples)])
        order = torch.cat([group.view(len(steps), -1) for group in indices], 1).flatten()
        return TransformParams.concatenate([fresh_views, hard_examples])[order], fresh_count

    def sample_fresh_views(self, steps: Tensor, generator: torch.Generator) -> TransformParams:
        """Return a new pose and print for each of the `(B,)` step numbers."""
        config = self.config
        draws = torch.rand(len(steps), generator=generator)
        if self._frames is None:
            views = self._sampler.sample(len(steps), generator)
            is_flipped = draws < 0.5
        else:
            # Frames are introduced one at a time, so the first steps fill the cache for only one.
            newest_indices = steps // config.frame_interval
            frame_counts = (newest_indices + 1).clamp_max(config.frame_count)
            indices = (newest_indices - (draws * frame_counts).long()) % FRAME_SEQUENCE_LENGTH
            frames = self._frames[indices]
            views = self._sample_offset_views(frames.photo_index, generator)
            views = replace(views, **{name: getattr(frames, name) for name in FRAME_FIELDS})
            is_flipped = indices % 2 == 1
        can_mirror = self._sampler.backgrounds.can_mirror[views.photo_index] & ~views.has_placement
        return replace(views, is_mirrored=is_flipped & can_mirror)

    def sample_hard_examples(self, count: int, generator: torch.Generator) -> TransformParams:
        """Remove views, chosen in proportion to their priority, and return them jittered."""
        weights = self._priorities + self.config.min_priority
        indices = weights.multinomial(count, generator=generator)
        views = self._views[indices]
        remaining = torch.ones(len(self)).index_fill(0, indices, 0).nonzero()[:, 0]
        self._views, self._priorities = self._views[remaining], self._priorities[remaining]
        random_views = self._sample_offset_views(views.photo_index, generator)
        pose = {
            name: getattr(views, name).lerp(getattr(random_views, name), self.config.pose_jitter)
            for name in POSE_FIELDS
        }
        return replace(views, **pose)

    def add_views(self, views: TransformParams, margins: Tensor) -> None:
        """Store `views` with priorities from their `(B,)` margins, evicting the oldest views."""
        priorities = (self.config.priority_margin - margins).sigmoid()
        self._views = TransformParams.concatenate([self._views, views])[-self.config.capacity :]
        self._priorities = torch.cat([self._priorities, priorities])[-self.config.capacity :]

    def state_dict(self) -> dict[str, Any]:
        return {
            "frames": None if self._frames is None else vars(self._frames),
            "views": vars(self._views),
            "priorities": self._priorities,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A checkpoint from another device may differ in whether it reuses frames.
        if self._frames is not None and state["frames"] is not None:
            self._frames = TransformParams(**state["frames"])
        self._views = TransformParams(**state["views"])
        self._priorities = state["priorities"]

    def _sample_offset_views(
        self, photo_index: Tensor, generator: torch.Generator
    ) -> TransformParams:
        """Return a view of each photo, with the patch at a random offset from the view's centre."""
        views = self._sampler.sample(len(photo_index), generator, photo_index)
        draws = torch.rand(len(photo_index), 2, generator=generator)
        return replace(views, offset=(2 * draws - 1) * self.config.max_offset)
