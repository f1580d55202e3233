"""The state of the images that an iterative attack is updating, and early stopping."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from physpatch.attacks.base import AttackBatch, AttackOutput
from physpatch.attacks.config import IterativeConfig
from physpatch.attacks.norms import project_images, quantize_images
from physpatch.config import Norm
from physpatch.objectives.base import is_adversarial

# Early stopping reads an accelerator once in this many steps, and the CPU in every step.
ACCELERATOR_CHECK_INTERVAL = 5


@dataclass(frozen=True)
class ActiveSet:
    """The `N` images of a batch that have not stopped. No method modifies its tensors.

    Attributes:
        batch: Their clean images, labels and masks.
        indices: `(N,)` indices in the original batch.
        images: `(N, 3, H, W)` current adversarial images.
        norm_indices: `(N, 3, H, W)` index of each element's norm, or None if there is one norm.
        linf_bounds: The minimum and maximum perturbation of each element, if linf is the only norm.
    """

    batch: AttackBatch
    indices: Tensor
    images: Tensor
    norm_indices: Tensor | None
    linf_bounds: tuple[Tensor, ...] = ()

    @classmethod
    def from_batch(cls, batch: AttackBatch, budgets: Mapping[Norm, float]) -> "ActiveSet":
        """Return the state of every image before the first step."""
        images = batch.images
        norm_indices = torch.zeros_like(images, dtype=torch.long) if len(budgets) > 1 else None
        if batch.initial_delta is not None:
            perturbed = images + batch.apply_mask(batch.initial_delta)
            images = project_images(perturbed, images, norm_indices, budgets)
        linf_bounds: tuple[Tensor, ...] = ()
        if budgets.keys() == {"linf"}:
            epsilon = budgets["linf"]
            linf_bounds = (
                (-batch.images).clamp_min_(-epsilon),
                (1 - batch.images).clamp_max_(epsilon),
            )
        indices = torch.arange(len(batch), device=images.device)
        return cls(batch, indices, images, norm_indices, linf_bounds)

    def __getitem__(self, positions: Tensor) -> "ActiveSet":
        norm_indices = None if self.norm_indices is None else self.norm_indices[positions]
        return ActiveSet(
            self.batch[positions],
            self.indices[positions],
            self.images[positions],
            norm_indices,
            tuple(bound[positions] for bound in self.linf_bounds),
        )

    def finalize_images(self, budgets: Mapping[Norm, float]) -> Tensor:
        """Return `images` as the attack outputs them."""
        if self.batch.quantize:
            return quantize_images(self.images, self.batch.images, self.norm_indices, budgets)
        return self.images.clamp(0, 1)


class _Snapshot(NamedTuple):
    step: int
    active: ActiveSet
    is_candidate: Tensor  # `(N,)` booleans: whether the step's forward pass was adversarial.


class EarlyStopping:
    """Records each image at its first success.

    A step's forward pass may use reduced precision and an input transform, so it only selects
    candidates. They are confirmed by `predict`, as the attack would output them. On an accelerator
    several steps are confirmed together, which gives the same result with fewer host reads.
    """

    def __init__(self, active: ActiveSet, config: IterativeConfig) -> None:
        self._config = config
        self._check_interval = 1 if active.images.is_cpu else ACCELERATOR_CHECK_INTERVAL
        self._snapshots: list[_Snapshot] = []
        self._output = AttackOutput(
            adversarial=torch.empty_like(active.images),
            step_counts=torch.full_like(active.indices, config.steps),
            norm_indices=None if active.norm_indices is None else active.norm_indices.clone(),
        )

    def record_step(self, step: int, active: ActiveSet, outputs: list[Any]) -> Tensor | None:
        """Return the positions in `active` of the images that continue, or None if all do.

        Args:
            outputs: The model's outputs for `active.images`, before the update of `step`.
        """
        is_candidate = is_adversarial(active.batch.objective, outputs)
        self._snapshots.append(_Snapshot(step, active, is_candidate))
        if len(self._snapshots) < self._check_interval and step < self._config.steps - 1:
            return None
        snapshots, self._snapshots = self._snapshots, []
        return self._store_successes(snapshots)

    def collect_output(self, unfinished: ActiveSet) -> AttackOutput:
        """Return the output for the whole batch, given the images that never stopped."""
        if len(unfinished.indices):
            self._store_images(unfinished, unfinished.finalize_images(self._config.budgets))
        return self._output

    def _store_successes(self, snapshots: list[_Snapshot]) -> Tensor | None:
        """Store each image's earliest confirmed snapshot, and return the others' positions."""
        device = snapshots[0].is_candidate.device
        is_candidate = torch.stack([snapshot.is_candidate for snapshot in snapshots]).cpu()
        if not is_candidate.any():
            return None
        candidates = _gather_snapshots(snapshots, is_candidate.nonzero().to(device))
        images = candidates.finalize_images(self._config.budgets)
        is_confirmed = candidates.batch.is_successful(images).cpu()
        if not is_confirmed.any():
            return None

        is_success = is_candidate.masked_scatter(is_candidate, is_confirmed)
        is_first_success = is_success & (is_success.cumsum(0) == 1)
        first_successes = is_first_success[is_candidate].nonzero()[:, 0]
        steps = snapshots[0].step + is_first_success.nonzero()[:, 0]
        remaining = (~is_success.any(0)).nonzero()[:, 0]
        # The three index tensors share one upload.
        parts = [first_successes, steps, remaining]
        first_successes, steps, remaining = (
            torch.cat(parts).to(device).split_with_sizes([len(part) for part in parts])
        )
        stopped = candidates[first_successes]
        self._store_images(stopped, images[first_successes])
        self._output.step_counts[stopped.indices] = steps
        return remaining

    def _store_images(self, active: ActiveSet, images: Tensor) -> None:
        self._output.adversarial[active.indices] = images
        if self._output.norm_indices is not None and active.norm_indices is not None:
            self._output.norm_indices[active.indices] = active.norm_indices


def _gather_snapshots(snapshots: list[_Snapshot], coordinates: Tensor) -> ActiveSet:
    """Return the images at `(M, 2)` pairs of snapshot index and position in the active set."""
    snapshot_indices, positions = coordinates.unbind(1)
    states = [snapshot.active for snapshot in snapshots]
    norm_indices = [state.norm_indices for state in states if state.norm_indices is not None]
    return ActiveSet(
        batch=states[0].batch[positions],
        indices=states[0].indices[positions],
        images=torch.stack([state.images for state in states])[snapshot_indices, positions],
        norm_indices=(
            torch.stack(norm_indices)[snapshot_indices, positions] if norm_indices else None
        ),
    )
