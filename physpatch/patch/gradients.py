"""The attack loss of one gradient step, and its gradient. Nothing here reads the device."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from physpatch.eot.pipeline import ViewBatch
from physpatch.models.preprocessing import Images
from physpatch.objectives.base import compute_margins
from physpatch.patch.problem import PatchProblem


class StepInputs(NamedTuple):
    """Everything that a step's gradients depend on."""

    problem: PatchProblem
    patch: Tensor
    batch: ViewBatch
    hinge_margin: float  # in logits


class StepGradients(NamedTuple):
    """The gradient with respect to the patch, and the margins that it comes from."""

    attack_gradient: Tensor  # of the attack loss plus any custom loss
    margins: Tensor  # (B,), each the minimum over the models


@torch.enable_grad()
def compute_step_gradients(steps: Sequence[StepInputs]) -> list[StepGradients]:
    """Return the gradients of each of `steps`, from a single pass of the model that they share."""
    steps = [step._replace(patch=step.patch.detach().requires_grad_()) for step in steps]
    patches = [step.patch for step in steps]
    step_outputs = _run_model(steps)
    losses, margins = zip(*map(_compute_attack_loss, steps, step_outputs), strict=True)
    return list(map(StepGradients, torch.autograd.grad(losses, patches), margins))


def _run_model(steps: Sequence[StepInputs]) -> list[list[Any]]:
    """Return the ensemble's outputs for the views of each step."""
    problem, patch, batch, _ = steps[0]
    if len(steps) == 1:
        return [problem.forward(patch, batch, "smooth", use_roi=True)]
    step_images = [step.problem.render_batch(step.patch, step.batch) for step in steps]
    inputs = {
        preprocessing: _concatenate_images([images[preprocessing] for images in step_images])
        for preprocessing in step_images[0]
    }
    outputs = problem.model.forward(inputs, "smooth")
    boundaries = accumulate((len(step.batch.params) for step in steps), initial=0)
    return [[output[start:stop] for output in outputs] for start, stop in pairwise(boundaries)]


def _concatenate_images(batches: Sequence[Images]) -> Images:
    """Return one tensor, or a list if a detector's images differ in size."""
    is_uniform = all(
        isinstance(batch, Tensor) and batch.shape[1:] == batches[0].shape[1:] for batch in batches
    )
    return torch.cat(list(batches)) if is_uniform else list(chain.from_iterable(batches))


def _compute_attack_loss(step: StepInputs, outputs: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Return the scalar loss, and the detached `(B,)` margins."""
    objective = step.batch.objects.bind_objective(step.problem.objective)
    soft_margins = compute_margins(objective, outputs, soft=True)
    loss = F.softplus(step.hinge_margin - soft_margins).mean()
    margins = compute_margins(objective, outputs).detach().amin(0)
    return loss + step.problem.compute_custom_loss(step.patch), margins
