"""What the patch optimisers share: stepping, timing, checkpoints and the result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from physpatch.imaging.artwork import Artwork
from physpatch.objectives.base import compute_success_rate
from physpatch.patch.config import OptimizerConfig
from physpatch.patch.problem import PatchProblem
from physpatch.patch.time_budget import TimeBudget
from physpatch.schemas.runs import HistoryPoint, StopReason

Stage = Literal["attack", "validate", "paper"]

ResultT = TypeVar("ResultT")
# A job that yields an optimiser before each call of its `step`. `scheduling.py` runs such jobs.
Steps = Generator["BaseOptimizer", None, ResultT]

HISTORY_INTERVAL = 5  # in gradient steps


@dataclass(frozen=True)
class OptimizationResult:
    """The outcome of a finished optimisation."""

    patch: Artwork  # at the artwork's full resolution
    stop_reason: StopReason
    step_count: int
    total_seconds: float
    elapsed_seconds: float  # since the optimisation was last resumed
    is_time_limited: bool  # whether `max_seconds` altered the schedule
    validation_margin: float  # the last margin quantile, or -inf if there was no validation
    history: list[HistoryPoint]


class BaseOptimizer(ABC):
    """A resumable patch optimisation.

    A step is atomic. If it is interrupted by any exception, `state_dict` and `export_patch`
    describe the last completed step, and the next call of `step` continues from there.

    Example:
        >>> while not optimizer.is_finished:
        ...     optimizer.step()
        >>> optimizer.get_result().patch

    Args:
        initial_patch: `(1, 3, h, w)`, at the resolution of `problem.reference`.
        generator: The source of all random draws. The optimiser takes ownership of it.
    """

    stage: Stage

    def __init__(
        self,
        problem: PatchProblem,
        config: OptimizerConfig,
        initial_patch: Tensor,
        generator: torch.Generator,
    ) -> None:
        self.problem = problem
        self.config = config
        self.generator = generator
        self.time_budget = TimeBudget(config.max_seconds)
        # `patch` is the best so far. It is never modified in place, so state dicts can share it.
        self.patch = initial_patch
        self.step_count = 0  # of gradient steps
        self.total_seconds = 0.0
        self.stop_reason: StopReason | None = None
        # `margins` covers every view that was not replayed. Each is the minimum over the models.
        self.margins: list[float] = []
        self._history: list[dict[str, Any]] = []
        # `_rollback_state` is the state before the current step. It is set only while a step is
        # incomplete.
        self._rollback_state: dict[str, Any] | None = None

    @property
    def is_finished(self) -> bool:
        return self.stop_reason is not None and self._rollback_state is None

    @property
    def elapsed_seconds(self) -> float:
        """The time since the optimisation was started or resumed."""
        return self.time_budget.elapsed_seconds

    @property
    def success_rate(self) -> float:
        """The attack success rate over the recent training views."""
        return compute_success_rate(self.margins[-self.config.success_window :])

    @property
    def validation_margin(self) -> float:
        """The margin quantile at the last validation, or -inf if there was none."""
        return -math.inf

    def step(self) -> None:
        """Take one gradient step, run one validation, or move on to the next stage."""
        if self.is_finished:
            raise RuntimeError(f"step() was called after stop_reason={self.stop_reason!r}.")
        if self._rollback_state is not None:
            self.load_state_dict(self._rollback_state)
        self._rollback_state = self._collect_state()

        self.time_budget.start_timer()
        previous_step_count = self.step_count
        self._run_stage()
        seconds = self.time_budget.measure_interval()
        self.time_budget.record_step(
            seconds, is_gradient_step=self.step_count > previous_step_count
        )
        self.total_seconds += seconds

        self._rollback_state = None

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the last completed step, as tensors and builtins only.

        Later steps do not modify the returned dictionary.
        """
        return self._rollback_state or self._collect_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict` of the same problem. The time limit starts again."""
        self._restore_state(state)
        self._rollback_state = None

    def export_patch(self) -> Artwork:
        """Return the best patch as of the last completed step, at the artwork's resolution."""
        return self.problem.upscale_patch(self.state_dict()["patch"])

    def get_result(self) -> OptimizationResult:
        if self.stop_reason is None or not self.is_finished:
            raise RuntimeError(f"get_result() was called during stage={self.stage!r}.")
        return OptimizationResult(
            patch=self.export_patch(),
            stop_reason=self.stop_reason,
            step_count=self.step_count,
            total_seconds=self.total_seconds,
            elapsed_seconds=self.elapsed_seconds,
            is_time_limited=self.time_budget.is_time_limited,
            validation_margin=self.validation_margin,
            history=[HistoryPoint(**point) for point in self._history],
        )

    def estimate_remaining_seconds(self) -> float:
        """Return a rough duration of the remaining schedule, ignoring `max_seconds`."""
        return self._estimate_remaining_cost() * self.time_budget.step_seconds

    @abstractmethod
    def _run_stage(self) -> None:
        """Do the work of one `step` in the current stage."""

    @abstractmethod
    def _estimate_remaining_cost(self) -> float:
        """Return the cost of the remaining schedule, in gradient steps."""

    def _record_measurement(
        self, step: int, fresh_margins: Sequence[float], distance: float
    ) -> None:
        """Store the `fresh_margins` that gradient step number `step` observed at `distance`."""
        self.margins += fresh_margins
        if step % HISTORY_INTERVAL == 0:
            self._history.append(
                {
                    "step": step,
                    "seconds": round(self.total_seconds, 2),
                    "success_rate": round(self.success_rate, 3),
                    "distance": round(distance, 4),
                }
            )

    def _set_result(self, patch: Tensor, stop_reason: StopReason) -> None:
        """Stop at `patch`, with its perturbation scaled down if `min_ssim` requires it."""
        self.problem.require_finite(patch.cpu())
        self.patch = self.problem.reference.lerp(patch, self._find_max_perturbation_scale(patch))
        self.stop_reason = stop_reason

    def _find_max_perturbation_scale(self, patch: Tensor) -> float:
        """Return the largest scale up to 1 at which the saved patch meets `min_ssim`."""

        def meets_min_ssim(scale: float) -> bool:
            scaled_patch = self.problem.reference.lerp(patch, scale)
            ssim = self.problem.measure_saved_ssim(scaled_patch, self.config.limits_worst_region)
            return ssim >= self.config.min_ssim

        if not self.config.min_ssim or meets_min_ssim(1):
            return 1.0
        lower, upper = 0.0, 1.0
        for _ in range(self.config.ssim_bisection_steps):
            midpoint = (lower + upper) / 2
            if meets_min_ssim(midpoint):
                lower = midpoint
            else:
                upper = midpoint
        return lower

    def _collect_state(self) -> dict[str, Any]:
        """Return the current state. It must share nothing that a step modifies in place."""
        return {
            "stage": self.stage,
            "patch": self.patch,
            "step_count": self.step_count,
            "total_seconds": self.total_seconds,
            "stop_reason": self.stop_reason,
            "margins": list(self.margins),
            "history": list(self._history),
            "generator": self.generator.get_state(),
            "time_budget": self.time_budget.state_dict(),
        }

    def _restore_state(self, state: Mapping[str, Any]) -> None:
        self.stage = state["stage"]
        self.patch = state["patch"].to(self.problem.device)
        self.step_count = state["step_count"]
        self.total_seconds = state["total_seconds"]
        self.stop_reason = state["stop_reason"]
        self.margins = list(state["margins"])
        self._history = list(state["history"])
        self.generator.set_state(state["generator"])
        self.time_budget.load_state_dict(state["time_budget"])
