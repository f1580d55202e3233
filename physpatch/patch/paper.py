"""Diff-Phys as the Diff-PGD authors' code runs it (Xue et al., 2023)."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from physpatch.diffusion.sdedit import compute_ddim_strengths, sdedit
from physpatch.objectives.base import compute_margins
from physpatch.patch.base import BaseOptimizer
from physpatch.patch.config import OptimizerConfig
from physpatch.patch.problem import PatchProblem
from physpatch.transfer import upload_tensors


class PaperOptimizer(BaseOptimizer):
    """Runs a fixed number of Adam steps on the input of SDEdit, with no distortion control.

    Each step uses one EOT view and new SDEdit noise. The result is one more random SDEdit sample.
    """

    def __init__(
        self,
        problem: PatchProblem,
        config: OptimizerConfig,
        initial_patch: Tensor,
        generator: torch.Generator,
    ) -> None:
        super().__init__(problem, config, initial_patch, generator)
        self.stage = "paper"
        self._latent = initial_patch.clone().requires_grad_()
        self._adam = torch.optim.Adam([self._latent], lr=config.paper.learning_rate)

    def _run_stage(self) -> None:
        config = self.config.paper
        is_complete = self.step_count >= config.steps
        if is_complete or self.time_budget.estimate_remaining_steps() < config.last_step_cost:
            patch = self._apply_sdedit(self.patch, self._sample_noise().to(self.problem.device))
            self._set_result(patch, "step limit" if is_complete else "time limit")
        else:
            self._take_gradient_step()

    @torch.enable_grad()
    def _take_gradient_step(self) -> None:
        problem = self.problem
        view = problem.prepare_batch(problem.eot.sampler.sample(1, self.generator))
        batch, noise = upload_tensors((view, self._sample_noise()), problem.device)
        patch = self._apply_sdedit(self._latent, noise)
        outputs = problem.forward(patch, batch)
        objective = batch.objects.bind_objective(problem.objective)
        distance = problem.compute_distance(patch)
        loss = torch.stack([objective.compute_paper_loss(output) for output in outputs]).mean()
        loss = loss + problem.compute_custom_loss(patch)
        if self.config.use_perceptual_loss:
            loss = loss + self.config.paper.advcam_weight * distance

        (self._latent.grad,) = torch.autograd.grad(loss, self._latent)
        self._adam.step()
        self.patch = self._latent.detach().clamp_(0, 1).clone()
        margins = compute_margins(objective, outputs).amin(0)
        measurements = torch.cat([margins, distance[None]]).detach().cpu()
        problem.require_finite(measurements)
        *margin_values, distance_value = measurements.tolist()
        self._record_measurement(self.step_count, margin_values, distance_value)
        self.step_count += 1

    def _apply_sdedit(self, latent: Tensor, noise: Tensor) -> Tensor:
        if self.problem.prior is None:
            return latent
        config = self.config.paper
        strengths = compute_ddim_strengths(config.ddim_steps, config.sdedit_steps)
        return sdedit(self.problem.prior, latent, strengths, noise, self.problem.mask)

    def _sample_noise(self) -> Tensor:
        return torch.randn(self.patch.shape, generator=self.generator)

    def _estimate_remaining_cost(self) -> float:
        return self.config.paper.steps - self.step_count

    def _collect_state(self) -> dict[str, Any]:
        # `torch.optim.Adam` updates its moments in place, so its state is copied.
        return super()._collect_state() | {"adam": deepcopy(self._adam.state_dict())}

    def _restore_state(self, state: Mapping[str, Any]) -> None:
        super()._restore_state(state)
        self._latent.detach().copy_(self.patch)
        self._adam.load_state_dict(deepcopy(state["adam"]))
