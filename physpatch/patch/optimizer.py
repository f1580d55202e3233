"""The default patch optimiser: projected gradient descent under EOT, with a diffusion prior."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physpatch.optim import SharedMomentAdam
from physpatch.patch.base import BaseOptimizer
from physpatch.patch.config import OptimizerConfig
from physpatch.patch.controller import DistortionController
from physpatch.patch.estimator import GradientEstimator
from physpatch.patch.gradients import StepInputs
from physpatch.patch.prior import DenoisingResidual
from physpatch.patch.problem import PatchProblem
from physpatch.patch.projection import Preconditioner, project_patch
from physpatch.patch.step_block import BlockResults
from physpatch.patch.validation import Validator
from physpatch.schemas.runs import StopReason


class PatchOptimizer(BaseOptimizer):
    """Finds the patch closest to the artwork that meets `target_success_rate` under EOT.

    The stages are:

    1. `attack`: Take Adam steps under cosine annealing, and project each onto the controller's
       target distance. A time limit only shortens this schedule.
    2. `validate`: Measure independent views. Scale the perturbation down if the success rate is
       exceeded, or repeat the end of stage 1 with a larger target distance if it is missed.

    Adam updates `iterate`, and `patch` is the EMA of the iterates.
    """

    def __init__(
        self,
        problem: PatchProblem,
        config: OptimizerConfig,
        initial_patch: Tensor,
        generator: torch.Generator,
    ) -> None:
        super().__init__(problem, config, initial_patch, generator)
        self.stage = "attack"
        self.progress = 0.0  # the completed fraction of the schedule
        self.retry_count = 0
        self._initial_target = max(config.controller.initial_target, self._measure_distance())
        self.controller = DistortionController(config.controller, self._initial_target)
        self._update_distance_limit()
        self.estimator = GradientEstimator(problem, config, generator)
        self.validator = Validator(problem, config)
        self._create_residual(generator.initial_seed())
        self._prior_gradient = torch.zeros_like(initial_patch)
        self._reset_adam(initial_patch)

    @property
    def validation_margin(self) -> float:
        return self.validator.margin_quantile

    @property
    def can_prefetch_gradients(self) -> bool:
        """Whether the next `step` may take a gradient at the result of `get_step_inputs`."""
        return self.stage == "attack" and not self.problem.uses_roi

    def get_step_inputs(self) -> StepInputs:
        return self.estimator.get_step_inputs(self.iterate)

    def warm_up(self) -> None:
        """Do the one-off work that would distort the durations of the first steps."""
        if self.problem.device.type != "cpu":
            self.estimator.warm_up(self.iterate)

    def step(self) -> None:
        """Take a step. If the device runs out of memory, repeat it with half as many views."""
        while True:
            try:
                super().step()
            except torch.OutOfMemoryError:
                self.load_state_dict(self.state_dict())
                if not self.estimator.halve_batch_size(self.step_count):
                    raise
            else:
                # A step that only changes the stage leaves its prefetched gradients unused.
                self.estimator.prefetched_gradients = None
                return

    def _run_stage(self) -> None:
        if self.stage == "validate":
            self._run_validation()
        elif self.progress < 1 and (total_steps := self._fit_schedule()) > 0:
            self._take_gradient_step(total_steps)
        else:
            self.stage = "validate"

    # The schedule

    def _compute_scheduled_steps(self) -> float:
        """Return the schedule's length for the current target distance, without a time limit."""
        config = self.config.schedule
        step_range = config.min_steps, config.max_steps
        return float(np.interp(self.controller.target_distance, config.target_range, step_range))

    def _fit_schedule(self) -> float:
        """Return the schedule's length within the time limit, or 0 if no step fits."""
        scheduled_steps = self._compute_scheduled_steps()
        remaining_steps = self.time_budget.estimate_remaining_steps()
        self.time_budget.is_time_limited = remaining_steps < self._estimate_remaining_cost()
        if remaining_steps < 1:
            return 0
        if not self.time_budget.is_time_limited:
            return scheduled_steps
        return remaining_steps / (1 - self.progress)

    def _estimate_remaining_cost(self) -> float:
        remaining_steps = max(1 - self.progress, 0) * self._compute_scheduled_steps()
        return remaining_steps + self.validator.estimate_cost()

    # Stage 1: attack

    def _take_gradient_step(self, total_steps: float) -> None:
        """Take one step of a schedule that has `total_steps` steps."""
        config, problem = self.config.schedule, self.problem
        if self.step_count < self.config.gradient.block_steps and self._minimizes_distortion:
            # A short schedule starts at a larger distance, since it has no time to search for one.
            shortening = max(config.min_steps / total_steps, 1)
            self.controller.set_target(shortening * self._initial_target)
        target_distance = self.controller.target_distance
        cosine_factor = (1 + math.cos(math.pi * self.progress)) / 2
        blur_weight = cosine_factor * self.config.projection.blur_weight
        preconditioner = Preconditioner(
            self.config.projection, problem.reference, self.iterate, blur_weight
        )

        gradients = self.estimator.compute_gradients(self.iterate)
        self.iterate.grad = preconditioner(
            gradients.attack_gradient + self._update_prior_gradient()
        )
        self._adam.param_groups[0]["lr"] = self._compute_learning_rate(cosine_factor, total_steps)
        self._adam.step()
        self.iterate.clamp_(0, 1)
        if self.config.use_perceptual_loss:
            projected, distance = project_patch(
                self.iterate,
                problem.compute_distance,
                target_distance,
                preconditioner,
                self.config.projection.iteration_count,
            )
            self.iterate.copy_(projected)
        else:
            distance = problem.compute_distance(self.iterate)
        ema_weight = config.ema_windows / min(total_steps, self.step_count + 1)
        self.patch = self.patch.lerp(self.iterate, min(ema_weight, config.max_ema_weight))

        results = self.estimator.complete_step(self.step_count, gradients.margins, distance)
        self.step_count += 1
        self.progress += 1 / total_steps
        if results:
            self._update_target_distance(results, total_steps)

    def _compute_learning_rate(self, cosine_factor: float, total_steps: float) -> float:
        config = self.config.schedule
        relative_target = min(self.controller.target_distance / config.full_rate_target, 1)
        final_factor = min(config.final_rate_steps / total_steps, 1)
        decay = final_factor + (1 - final_factor) * cosine_factor
        return config.learning_rate * math.sqrt(relative_target) * decay

    def _update_prior_gradient(self) -> Tensor | float:
        """Recompute the prior's gradient every `interval` steps, and return it weighted."""
        config = self.config.prior
        target_distance = self.controller.target_distance
        weight = float(np.interp(target_distance, config.decay_range, (config.weight, 0)))
        if self._residual is None or not weight:
            return 0
        if (self.step_count + 1) % config.interval == 0:
            self._prior_gradient = self._residual.compute_gradient(self.iterate) * self.problem.mask
        return weight * self._prior_gradient

    # The feedback between blocks of steps, on the CPU

    @property
    def _minimizes_distortion(self) -> bool:
        return self.config.mode == "min_distortion"

    def _update_target_distance(self, results: BlockResults, total_steps: float) -> None:
        self._update_distance_limit()
        block_steps = len(results.distances)
        for index, margins in enumerate(results.fresh_margins):
            distance = float(results.distances[index])
            self.controller.record_margins(margins, distance)
            self._record_measurement(self.step_count - block_steps + index, margins, distance)
        if self.retry_count or not self._minimizes_distortion:
            return  # The validation or `min_ssim` has set the target.

        config = self.config.controller
        setpoint = self.config.target_success_rate
        max_increase = config.max_log_change / total_steps
        # A shortened schedule has no time to recover from too fast a decrease.
        max_decrease = min(max_increase, config.max_log_change / self._compute_scheduled_steps())
        if not self.time_budget.is_time_limited:
            setpoint *= float(np.interp(self.progress, (0, 1), config.setpoint_fractions))
            damping = config.linear_growth_target / self.controller.target_distance
            max_increase *= float(np.clip(damping, min(self.progress, 1), 1))
        self.controller.update_target(
            setpoint, (-block_steps * max_decrease, block_steps * max_increase)
        )

    def _update_distance_limit(self) -> None:
        if not self.config.min_ssim:
            return
        measurements = (
            self.problem.compute_distance(self.patch),
            self.problem.estimate_ssim(self.patch, self.config.limits_worst_region),
        )
        distance, ssim = torch.stack(measurements).tolist()
        self.controller.update_limit(distance, ssim, self.config.min_ssim)
        if not self._minimizes_distortion:
            self.controller.set_target(self.controller.distance_limit)

    def _measure_distance(self) -> float:
        return float(self.problem.compute_distance(self.patch))

    # Stage 2: validate

    def _run_validation(self) -> None:
        config, validator = self.config, self.validator
        if self.time_budget.is_time_limited:
            self._set_result(self.patch, "time limit")
            return
        stop_reason: StopReason = "step limit" if config.mode == "probe" else "converged"
        if config.mode != "max_margin":
            previous_margin, previous_rate = validator.margin_quantile, validator.success_rate
            validator.measure_margins(self.patch, self.generator)
            if self._minimizes_distortion and self._is_retry_needed(previous_margin, previous_rate):
                self._start_retry()
                return
        if self._minimizes_distortion and config.use_perceptual_loss and self.validation_margin > 0:
            self.patch = validator.shrink_perturbation(self.patch)
        self._set_result(self.patch, stop_reason)

    def _is_retry_needed(self, previous_margin: float, previous_rate: float) -> bool:
        """Return whether the patch misses the success rate, and can still improve."""
        config = self.config.validation
        # An infeasible photo fixes the lower tail, while the other photos may still improve.
        has_improved = (
            self.validation_margin > (1 - config.min_shortfall_reduction) * previous_margin
            or self.validator.success_rate > previous_rate
        )
        return (
            self.validator.is_below_target
            and has_improved
            and self.retry_count < config.max_retries
            and not (self.retry_count and self.controller.is_target_at_limit)
        )

    def _start_retry(self) -> None:
        config = self.config.validation
        margin_std = float(self.validator.margins.std())
        log_growth = self.controller.estimate_log_growth(self.validation_margin, margin_std)
        log_growth = min(log_growth, config.max_log_growth)
        self.retry_count += 1
        # If one retry was not enough, the margins respond less than the estimate assumes.
        growth = math.exp(self.retry_count * log_growth)
        self.controller.set_target(growth * self._measure_distance())
        # A larger correction repeats more of the schedule.
        self.progress = float(
            np.interp(log_growth, (0, config.max_log_growth), config.retry_progress)
        )
        self.stage = "attack"

    # State

    def _reset_adam(self, iterate: Tensor) -> None:
        """Start a new Adam optimiser at a copy of `iterate`. Each step sets its learning rate."""
        self.iterate = iterate.clone()
        self._adam = SharedMomentAdam([self.iterate], lr=0, betas=self.config.gradient.betas)

    def _create_residual(self, seed: int) -> None:
        prior, reference = self.problem.prior, self.problem.reference
        self._prior_seed = seed
        self._residual = (
            DenoisingResidual(self.config.prior, prior, reference, seed) if prior else None
        )

    def _collect_state(self) -> dict[str, Any]:
        return super()._collect_state() | {
            "iterate": self.iterate.clone(),
            "prior_seed": self._prior_seed,
            "prior_gradient": self._prior_gradient,
            "progress": self.progress,
            "retry_count": self.retry_count,
            "adam": self._adam.state_dict(),
            "controller": self.controller.state_dict(),
            "estimator": self.estimator.state_dict(),
            "validator": self.validator.state_dict(),
        }

    def _restore_state(self, state: Mapping[str, Any]) -> None:
        super()._restore_state(state)
        self._reset_adam(state["iterate"].to(self.problem.device))
        self._create_residual(state["prior_seed"])
        self._prior_gradient = state["prior_gradient"].to(self.problem.device)
        self.progress = state["progress"]
        self.retry_count = state["retry_count"]
        self._adam.load_state_dict(state["adam"])
        self.controller.load_state_dict(state["controller"])
        self.estimator.load_state_dict(state["estimator"])
        self.validator.load_state_dict(state["validator"])
