"""Projected gradient descent (PGD), whose loop Diff-PGD and the multi-norm attacks also use."""

from dataclasses import replace
from typing import Any, ClassVar, Protocol

import torch
from pydantic import Field
from torch import Tensor

from physpatch.attacks.active_set import ActiveSet, EarlyStopping
from physpatch.attacks.base import AttackBatch, AttackOutput, AuxiliaryNetworks
from physpatch.attacks.config import IterativeConfig, SingleNormConfig
from physpatch.attacks.norms import normalize_gradient, project_images
from physpatch.config import Norm
from physpatch.errors import UserError
from physpatch.units import parse_epsilon


class PGDConfig(SingleNormConfig, IterativeConfig):
    """PGD (Madry et al., 2018). With a mask it is regional PGD (rPGD)."""

    method: str = "pgd"
    step_size: float | None = Field(default=None, gt=0)

    paper_defaults: ClassVar[dict[str, Any]] = {"early_stop": False}

    @classmethod
    def resolve_fields(
        cls, options: dict[str, Any], input_size: tuple[int, int], is_quantized: bool
    ) -> dict[str, Any]:
        fields = super().resolve_fields(options, input_size, is_quantized)
        if "step_size" in fields:
            fields["step_size"] = parse_epsilon(fields["step_size"], "step_size")
        return fields

    def get_step_size(self, norm: Norm) -> float:
        return self.step_size or super().get_step_size(norm)


class InputTransform(Protocol):
    """A differentiable transform between the adversarial images and the model."""

    def __call__(self, images: Tensor, active_indices: Tensor, step: int) -> Tensor:
        """Transform `images`, which are at `active_indices` of the batch, for the given `step`."""


class NormSelector(Protocol):
    """The rule by which a multi-norm attack assigns a norm to each element in each step."""

    def __call__(self, active: ActiveSet, gradient: Tensor, updates: Tensor) -> Tensor:
        """Return `(N, 3, H, W)` indices into the first dimension of `updates`.

        Args:
            active: The `N` images that are being attacked.
            gradient: `(N, 3, H, W)` masked gradient of the loss.
            updates: `(norms, N, 3, H, W)` steepest-descent step under each norm.
        """


def run_pgd(batch: AttackBatch, config: PGDConfig, networks: AuxiliaryNetworks) -> AttackOutput:
    return run_projected_descent(batch, config)


def run_projected_descent(
    batch: AttackBatch,
    config: IterativeConfig,
    *,
    transform: InputTransform | None = None,
    select_norms: NormSelector | None = None,
) -> AttackOutput:
    """Minimise the attack loss within `config.budgets`, on the device of `batch`.

    With `config.early_stop`, an image leaves the active set at its first success.

    Args:
        transform: Applied to the images before each forward pass.
        select_norms: Required if there are several norms. Each norm then bounds only the
            elements that are assigned to it.
    """
    active = ActiveSet.from_batch(batch, config.budgets)
    stopping = EarlyStopping(active, config) if config.early_stop else None
    checksum = batch.images.new_zeros(())  # It is finite only if every loss and gradient is.

    for step in range(config.steps):
        inputs = active.images.detach().requires_grad_()
        with torch.enable_grad():
            transformed = transform(inputs, active.indices, step) if transform else inputs
            outputs = batch.model.forward(transformed)
            loss = active.batch.compute_output_losses(outputs).sum()
        remaining = stopping.record_step(step, active, outputs) if stopping else None
        if remaining is not None:
            active = active[remaining]
            if len(remaining) == 0:
                break

        (gradient,) = torch.autograd.grad(loss, inputs)
        gradient = active.batch.apply_mask(gradient if remaining is None else gradient[remaining])
        checksum += loss.detach() + gradient.sum()
        active = _take_step(active, gradient, config, select_norms)

    batch.model.require_finite_passes()
    if not checksum.isfinite():
        raise UserError(
            "The loss or its gradient has NaN or infinity, so the attack cannot run.\n"
            "Check the weights, and add a small constant wherever the model, transform or loss "
            "takes a root, logarithm or norm of zero."
        )
    if stopping:
        return stopping.collect_output(active)
    step_counts = torch.full_like(active.indices, config.steps)
    return AttackOutput(active.finalize_images(config.budgets), step_counts, active.norm_indices)


def _take_step(
    active: ActiveSet, gradient: Tensor, config: IterativeConfig, select_norms: NormSelector | None
) -> ActiveSet:
    """Return `active` after one projected steepest-descent step."""
    if active.linf_bounds:
        # This equals the general case below, with one allocation in place of ten.
        clean_images = active.batch.images
        min_delta, max_delta = active.linf_bounds
        delta = (
            gradient.sign()
            .mul_(-config.get_step_size("linf"))
            .add_(active.images)
            .sub_(clean_images)
        )
        images = delta.clamp_min_(min_delta).clamp_max_(max_delta).add_(clean_images)
        return replace(active, images=images)

    # The rounding error of a norm depends on the memory layout.
    descent = -gradient.contiguous()
    updates = [
        config.get_step_size(norm) * normalize_gradient(norm, descent, active.images)
        for norm in config.budgets
    ]
    update = updates[0]
    norm_indices = None
    if select_norms and len(updates) > 1:
        stacked_updates = torch.stack(updates)
        norm_indices = select_norms(active, -descent, stacked_updates)
        update = stacked_updates.gather(0, norm_indices[None])[0]
    images = project_images(
        active.images + update, active.batch.images, norm_indices, config.budgets
    )
    return replace(active, images=images, norm_indices=norm_indices)
