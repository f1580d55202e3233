"""The stochastic gradient of the patch optimiser: which views a step uses, and how many."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from physpatch.patch.config import OptimizerConfig
from physpatch.patch.gradients import StepGradients, StepInputs, compute_step_gradients
from physpatch.patch.problem import PatchProblem
from physpatch.patch.replay_buffer import ReplayBuffer
from physpatch.patch.step_block import BlockResults, StepBlock

MIN_GRADIENT_NORM = 1e-20  # prevents division by zero


class GradientEstimator:
    """Samples views in blocks of steps, and computes each step's gradients on the device.

    Args:
        generator: The optimiser's generator, whose state the optimiser saves.

    Attributes:
        prefetched_gradients: The next result of `compute_gradients`, if it was computed together
            with those of other optimisers.
    """

    def __init__(
        self, problem: PatchProblem, config: OptimizerConfig, generator: torch.Generator
    ) -> None:
        self._problem = problem
        self._config = config
        self._generator = generator
        frame_seed = generator.initial_seed() if problem.uses_roi else None
        self._replay_buffer = ReplayBuffer(config.replay, problem.eot.sampler, frame_seed)
        self._batch_size = config.gradient.batch_size
        self._norm_ema = problem.reference.new_zeros(())
        self._block = self._sample_block(first_step=0)
        self.prefetched_gradients: StepGradients | None = None

    def get_step_inputs(self, patch: Tensor) -> StepInputs:
        """Return the inputs of the block's next step."""
        batch = self._block.get_next_batch()
        return StepInputs(self._problem, patch, batch, self._config.gradient.hinge_margin)

    def compute_gradients(self, patch: Tensor) -> StepGradients:
        """Return the next step's gradients, with an attack gradient of about unit norm."""
        gradients, self.prefetched_gradients = self.prefetched_gradients, None
        if gradients is None:
            (gradients,) = compute_step_gradients([self.get_step_inputs(patch)])
        return self._normalize_attack_gradient(gradients)

    def complete_step(self, step: int, margins: Tensor, distance: Tensor) -> BlockResults | None:
        """Record step number `step`. If it ends the block, read and return the block's results."""
        self._block.record_step(margins, distance)
        if not self._block.is_complete:
            return None
        results = self._block.read_results()
        self._problem.require_finite(results.margins + results.distances[:, None])
        self._replay_buffer.add_views(results.views, results.margins.flatten())
        self._block = self._sample_block(step + 1)
        return results

    def warm_up(self, patch: Tensor) -> None:
        """Select the device's kernels."""
        with suppress(torch.OutOfMemoryError):  # The first step handles it.
            compute_step_gradients([self.get_step_inputs(patch)])

    def halve_batch_size(self, step: int) -> bool:
        """Continue from `step` with half as many views. Return False if there is only one."""
        if self._batch_size == 1:
            return False
        self._batch_size //= 2
        self._block = self._sample_block(step)
        return True

    def state_dict(self) -> dict[str, Any]:
        return {
            "norm_ema": self._norm_ema,
            "block": self._block.state_dict(),
            "replay_buffer": self._replay_buffer.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._norm_ema = state["norm_ema"].to(self._problem.device)
        self._block = StepBlock.from_state_dict(self._problem, state["block"])
        self._replay_buffer.load_state_dict(state["replay_buffer"])
        self.prefetched_gradients = None

    def _sample_block(self, first_step: int) -> StepBlock:
        config = self._config.gradient
        steps = range(first_step, first_step + config.block_steps)
        views, fresh_count = self._replay_buffer.sample_batches(
            self._batch_size, steps, self._generator
        )
        return StepBlock(self._problem, views, self._batch_size, fresh_count)

    def _normalize_attack_gradient(self, gradients: StepGradients) -> StepGradients:
        """Divide the attack gradient by the EMA of its norm, and clip the result to `max_norm`."""
        config = self._config.gradient
        norm, ema = gradients.attack_gradient.norm(), self._norm_ema
        self._norm_ema = torch.where(ema > 0, ema.lerp(norm, config.norm_ema_weight), norm)
        divisor = self._norm_ema.maximum(norm / config.max_norm).clamp_min(MIN_GRADIENT_NORM)
        return gradients._replace(attack_gradient=gradients.attack_gradient / divisor)
