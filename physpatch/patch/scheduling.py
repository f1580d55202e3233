"""Running several jobs in lockstep, so that their optimisers share each pass of the model."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import TypeVar

import torch

from physpatch.patch.base import BaseOptimizer, Steps
from physpatch.patch.gradients import compute_step_gradients
from physpatch.patch.optimizer import PatchOptimizer

ResultT = TypeVar("ResultT")


def run_job(job: Steps[ResultT]) -> ResultT:
    (result,) = run_jobs_together([job])
    return result


def run_jobs_together(jobs: Sequence[Steps[ResultT]]) -> list[ResultT]:
    """Return the result of each job, which equals its result from `run_job` up to rounding.

    The jobs must attack the same model. If one raises an exception, the others are closed.
    """
    results: dict[int, ResultT] = {}
    group_size = len(jobs)
    with ExitStack() as stack:
        active_jobs = {index: stack.enter_context(closing(job)) for index, job in enumerate(jobs)}
        while active_jobs:
            optimizers = []
            for index, job in list(active_jobs.items()):
                try:
                    optimizers.append(next(job))
                except StopIteration as completion:
                    results[index] = completion.value
                    del active_jobs[index]
            try:
                _prefetch_gradients(optimizers, group_size)
            except torch.OutOfMemoryError:
                group_size //= 2  # An optimiser with no prefetched gradients computes its own.
    return [results[index] for index in range(len(jobs))]


def _prefetch_gradients(optimizers: Sequence[BaseOptimizer], group_size: int) -> None:
    """Compute the next gradients of `optimizers`, for `group_size` of them in each model pass."""
    ready = [
        optimizer
        for optimizer in optimizers
        if isinstance(optimizer, PatchOptimizer) and optimizer.can_prefetch_gradients
    ]
    if min(group_size, len(ready)) < 2:
        return
    for start in range(0, len(ready), group_size):
        group = ready[start : start + group_size]
        steps = [optimizer.get_step_inputs() for optimizer in group]
        for optimizer, gradients in zip(group, compute_step_gradients(steps), strict=True):
            optimizer.estimator.prefetched_gradients = gradients
