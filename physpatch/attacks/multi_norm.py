"""Attacks under several norms: the Multiple Perturbation Attack (MPA) and its two baselines."""

from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from physpatch.attacks.active_set import ActiveSet
from physpatch.attacks.base import AttackBatch, AttackOutput, AuxiliaryNetworks
from physpatch.attacks.config import IterativeConfig, resolve_epsilon
from physpatch.attacks.norms import project_images
from physpatch.attacks.pgd import run_projected_descent
from physpatch.config import NORMS, Norm
from physpatch.objectives.base import compute_margins

SOFTMAX_TEMPERATURE = 0.01
COEFFICIENT_LEARNING_RATE = 0.01  # This value is not from the MPA paper.
DEFAULT_MULTI_NORM_EPSILONS: dict[Norm, float] = {"linf": 2 / 255, "l2": 0.25, "l1": 4}


class MultiNormConfig(IterativeConfig):
    """An attack under each norm that has an `eps_linf`, `eps_l2` or `eps_l1` option.

    If none of the three is set, the attack uses `DEFAULT_MULTI_NORM_EPSILONS`.
    """

    steps: int = Field(default=20, ge=1)

    @classmethod
    def resolve_fields(
        cls, options: dict[str, Any], input_size: tuple[int, int], is_quantized: bool
    ) -> dict[str, Any]:
        fields = dict(options)
        epsilons = {norm: fields.pop(f"eps_{norm}") for norm in NORMS if f"eps_{norm}" in fields}
        budgets = {
            norm: resolve_epsilon(norm, eps, input_size, f"eps_{norm}", is_quantized=is_quantized)
            for norm, eps in (epsilons or DEFAULT_MULTI_NORM_EPSILONS).items()
        }
        return {"budgets": budgets} | fields

    @property
    def model_pass_count(self) -> int:
        return self.steps * len(self.budgets)


class MPAConfig(MultiNormConfig):
    """The hyperparameters of MPA.

    Attributes:
        inner_steps: Gradient steps on the mixing coefficients in each attack step. 0 selects
            one step on the linearised loss, which needs no extra pass of the model.
    """

    method: str = "mpa"
    inner_steps: int = Field(default=0, ge=0)

    paper_defaults: ClassVar[dict[str, Any]] = {"inner_steps": 17}
    notes = (
        "In MPA each norm bounds only the pixels that are assigned to it, so the perturbation may "
        "exceed every single epsilon. Its success rate is not directly comparable with that of a "
        "single-norm attack: see the measured norms.",
    )

    @property
    def model_pass_count(self) -> int:
        return self.steps * (1 + self.inner_steps)


class MSDConfig(MultiNormConfig):
    """Multi Steepest Descent (Maini et al., 2020)."""

    method: str = "msd"


class WorstCaseConfig(MultiNormConfig):
    """The worst case over separate PGD attacks, one under each norm."""

    method: str = "worst"


class MPANormSelector:
    """MPA's `NormSelector`. It learns mixing coefficients, which persist between attack steps."""

    def __init__(self, batch: AttackBatch, config: MPAConfig) -> None:
        self._inner_steps = config.inner_steps
        self._coefficients = batch.images.new_zeros(len(config.budgets), *batch.images.shape)

    @torch.enable_grad()
    def __call__(self, active: ActiveSet, gradient: Tensor, updates: Tensor) -> Tensor:
        coefficients = self._coefficients[:, active.indices]
        for _ in range(max(self._inner_steps, 1)):
            coefficients.requires_grad_()
            weights = (coefficients / SOFTMAX_TEMPERATURE).softmax(0)
            mixed_update = (weights * updates).sum(0)
            if self._inner_steps == 0:
                loss = (gradient * mixed_update).sum()
            else:
                images = (active.images + mixed_update).clamp(0, 1)
                loss = active.batch.compute_image_losses(images).sum()
            (coefficient_gradient,) = torch.autograd.grad(loss, coefficients)
            coefficients = coefficients.detach() - COEFFICIENT_LEARNING_RATE * coefficient_gradient
        self._coefficients[:, active.indices] = coefficients
        return coefficients.max(0).indices


def run_mpa(batch: AttackBatch, config: MPAConfig, networks: AuxiliaryNetworks) -> AttackOutput:
    """Update each element with the step of the norm that has its largest mixing coefficient."""
    return run_projected_descent(batch, config, select_norms=MPANormSelector(batch, config))


def run_msd(batch: AttackBatch, config: MSDConfig, networks: AuxiliaryNetworks) -> AttackOutput:
    """Update each whole image with the step of the norm that gives the lowest loss."""
    select_norms = partial(_select_lowest_loss_norms, config)
    return run_projected_descent(batch, config, select_norms=select_norms)


def _select_lowest_loss_norms(
    config: MSDConfig, active: ActiveSet, gradient: Tensor, updates: Tensor
) -> Tensor:
    """Evaluate each norm's projected step. The last three arguments are a `NormSelector`'s."""
    losses = []
    for norm_index, update in enumerate(updates):
        candidates = project_images(
            active.images + update, active.batch.images, norm_index, config.budgets
        )
        losses.append(active.batch.compute_image_losses(candidates))
    return torch.stack(losses).argmin(0).reshape(-1, 1, 1, 1).expand_as(active.images)


def run_worst_case(
    batch: AttackBatch, config: WorstCaseConfig, networks: AuxiliaryNetworks
) -> AttackOutput:
    """Run PGD under each norm, and return each image's result with the largest margin."""
    outputs = [
        run_projected_descent(batch, config.model_copy(update={"budgets": {norm: epsilon}}))
        for norm, epsilon in config.budgets.items()
    ]
    # The first dimension of `candidates`, `margins` and `step_counts` is the norm.
    candidates = torch.stack([output.adversarial for output in outputs])
    margins = torch.stack(
        [
            compute_margins(batch.objective, batch.model.predict(images)).amin(0)
            for images in candidates
        ]
    )
    step_counts = torch.stack([output.step_counts for output in outputs])
    best_norm_indices = margins.argmax(0)
    return AttackOutput(
        adversarial=candidates[
            best_norm_indices, torch.arange(len(batch), device=candidates.device)
        ],
        # The attacks are independent, so the earliest success determines the step count.
        step_counts=step_counts.where(margins > 0, config.steps).amin(0),
        norm_indices=best_norm_indices.reshape(-1, 1, 1, 1).expand_as(batch.images),
    )
