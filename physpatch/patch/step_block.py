"""A block of consecutive gradient steps, which share one upload and one download."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from physpatch.eot.params import TransformParams
from physpatch.eot.pipeline import ViewBatch
from physpatch.patch.problem import PatchProblem
from physpatch.transfer import upload_tensors


class BlockResults(NamedTuple):
    """The measurements of a block's steps, on the CPU."""

    views: TransformParams
    margins: Tensor  # (steps, batch size), each the minimum over the models
    fresh_margins: list[list[float]]  # those of each step's views that were not replayed
    distances: Tensor  # (steps,)


class StepBlock:
    """Holds the views of several steps on the device, and collects what those steps measure.

    Args:
        views: The batches of all the steps, concatenated.
        fresh_count: The number of leading views in each batch that are not replayed.
        measurements: The rows that `record_step` has already stored.
    """

    def __init__(
        self,
        problem: PatchProblem,
        views: TransformParams,
        batch_size: int,
        fresh_count: int,
        measurements: Sequence[Tensor] = (),
    ) -> None:
        self._batch_size = batch_size
        self._fresh_count = fresh_count
        self._batches = upload_tensors(problem.prepare_batch(views), problem.device)
        self._measurements = [row.to(problem.device) for row in measurements]

    @property
    def is_complete(self) -> bool:
        return len(self._measurements) * self._batch_size == len(self._batches.params)

    def get_next_batch(self) -> ViewBatch:
        start = len(self._measurements) * self._batch_size
        return self._batches.select_views(slice(start, start + self._batch_size))

    def record_step(self, margins: Tensor, distance: Tensor) -> None:
        """Store a step's `(B,)` margins and its scalar distance, which are on the device."""
        self._measurements.append(torch.cat([margins, distance[None]]))

    def read_results(self) -> BlockResults:
        rows = torch.stack(self._measurements).cpu()
        margins, distances = rows[:, :-1], rows[:, -1]
        fresh_margins = margins[:, : self._fresh_count].tolist()
        return BlockResults(self._batches.params, margins, fresh_margins, distances)

    def state_dict(self) -> dict[str, Any]:
        return {
            "views": vars(self._batches.params),
            "batch_size": self._batch_size,
            "fresh_count": self._fresh_count,
            "measurements": list(self._measurements),
        }

    @classmethod
    def from_state_dict(cls, problem: PatchProblem, state: Mapping[str, Any]) -> Self:
        views = TransformParams(**state["views"])
        return cls(problem, views, state["batch_size"], state["fresh_count"], state["measurements"])
