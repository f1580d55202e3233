"""Gradient computation, and the Adam variants that the patch optimiser and the attacks use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

ADAM_EPSILON = 1e-8
MAX_SHARED_UPDATE = 2  # in multiples of the learning rate


@torch.enable_grad()
def compute_gradient(loss_function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Return the gradient of the scalar `loss_function` at `inputs`, retaining no graph."""
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(loss_function(inputs), inputs)[0]


class _BiasCorrectedAdam(torch.optim.Optimizer, ABC):
    """Adam (Kingma and Ba, 2015) that stores its moments with the bias already corrected.

    The stored moments stay valid when `betas` changes between steps. `step` replaces the state
    instead of modifying it in place, so an earlier `state_dict()` remains a valid snapshot.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float, betas: tuple[float, float] = (0.9, 0.999)
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the loss from `closure`."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        moments = self._update_moments(parameter, parameter.grad, group["betas"])
                        parameter.sub_(group["lr"] * self._compute_update(*moments))
        return loss

    def _update_moments(
        self, parameter: Tensor, gradient: Tensor, betas: tuple[float, float]
    ) -> tuple[Tensor, Tensor]:
        """Add `gradient` to the EMAs of `parameter`, and return the first and second moment."""
        zero = parameter.new_zeros(())
        state = self.state[parameter] or {"step": 0, "exp_avg": zero, "exp_avg_sq": zero}
        step = state["step"] + 1
        # Dividing each EMA weight by 1 - beta ** step is equivalent to Adam's bias correction.
        first_weight, second_weight = ((1 - beta) / (1 - beta**step) for beta in betas)
        squared_gradient = self._square_gradient(gradient)
        exp_avg = state["exp_avg"] + first_weight * (gradient - state["exp_avg"])
        exp_avg_sq = state["exp_avg_sq"] + second_weight * (squared_gradient - state["exp_avg_sq"])
        self.state[parameter] = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        return exp_avg, exp_avg_sq

    @abstractmethod
    def _square_gradient(self, gradient: Tensor) -> Tensor:
        """Return the sample that `gradient` contributes to the second moment."""

    def _compute_update(self, exp_avg: Tensor, exp_avg_sq: Tensor) -> Tensor:
        """Return the value to subtract from the parameter at a learning rate of 1."""
        return exp_avg / (exp_avg_sq.sqrt() + ADAM_EPSILON)


class ElementwiseAdam(_BiasCorrectedAdam):
    """Standard Adam. It equals `torch.optim.Adam` up to floating-point rounding."""

    def _square_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.square()


class SharedMomentAdam(_BiasCorrectedAdam):
    """Adam with one second moment for all the elements of a parameter.

    Standard Adam moves every pixel at a similar rate, even one with a negligible gradient. With a
    shared second moment, the update stays proportional to the gradient.
    """

    def _square_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.square().mean()

    def _compute_update(self, exp_avg: Tensor, exp_avg_sq: Tensor) -> Tensor:
        # Without clipping, a sparse gradient would move a few pixels across their whole range.
        update = super()._compute_update(exp_avg, exp_avg_sq)
        return update.clamp(-MAX_SHARED_UPDATE, MAX_SHARED_UPDATE)
