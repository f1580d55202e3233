"""Measuring a patch on validation views, which the optimiser never takes gradients from."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from physpatch.eot.params import TransformParams
from physpatch.eot.printer import use_typical_print
from physpatch.objectives.base import compute_success_rate
from physpatch.patch.config import OptimizerConfig
from physpatch.patch.problem import PatchProblem


def compute_margin_quantile(
    margins: Tensor, config: OptimizerConfig, *, use_reserve: bool = True
) -> float:
    """Return the lower-tail margin, which is positive if `target_success_rate` is met.

    Args:
        margins: `(N,)` logit margins of validation views.
        use_reserve: Whether to require a higher rate, to allow for sampling error.
    """
    validation = config.validation
    failure_rate = 1 - config.target_success_rate
    reserve = 0.0
    if use_reserve:
        variance = config.target_success_rate * failure_rate / validation.view_count
        reserve = min(validation.reserve_standard_errors * math.sqrt(variance), failure_rate)
    levels = torch.linspace(failure_rate - reserve, failure_rate, validation.quantile_count)
    return float(margins.quantile(levels).mean())


class Validator:
    """Holds the validation views of one optimisation, with their latest margins."""

    def __init__(self, problem: PatchProblem, config: OptimizerConfig) -> None:
        self._problem = problem
        self._config = config
        self.views: TransformParams | None = None
        self.margins = torch.zeros(0)

    @property
    def margin_quantile(self) -> float:
        """The latest lower-tail margin with its reserve, or -inf before the first measurement."""
        if self.views is None:
            return -math.inf
        return compute_margin_quantile(self.margins, self._config)

    @property
    def success_rate(self) -> float:
        """The fraction of positive margins, or 0 before the first measurement."""
        return compute_success_rate(self.margins.tolist())

    @property
    def is_below_target(self) -> bool:
        """Whether the latest margins miss `target_success_rate` even without the reserve."""
        return compute_margin_quantile(self.margins, self._config, use_reserve=False) < 0

    def measure_margins(self, patch: Tensor, generator: torch.Generator) -> None:
        """Update `margins` for `patch`. The first call samples the views.

        Later calls evaluate only the views with the lowest margins, and shift the other margins
        by the median change.
        """
        config = self._config
        if self.views is None:
            sampler = self._problem.eot.sampler
            views = sampler.sample(config.validation.view_count, generator, quasi_random=True)
            # The target rate applies to the score, which is for the typical print.
            self.views = use_typical_print(views, sampler.ranges)
            self.margins = self._problem.compute_margins(patch, self.views)
            return
        fraction = config.validation.revalidated_fraction + 1 - config.target_success_rate
        indices = self.margins.argsort()[: round(len(self.views) * fraction)]
        new_margins = self._problem.compute_margins(patch, self.views[indices])
        median_change = (new_margins - self.margins[indices]).median()
        self.margins = (self.margins + median_change).scatter(0, indices, new_margins)

    def shrink_perturbation(self, patch: Tensor) -> Tensor:
        """Return `patch` with its perturbation scaled down until `margin_quantile` is about 0.

        The slope of the margin comes from a finite difference on the views nearest the quantile.
        """
        assert self.views is not None
        config = self._config.validation
        reference = self._problem.reference
        excess_margin = self.margin_quantile
        indices = (self.margins - excess_margin).abs().argsort()[: config.shrinkage_view_count]
        smallest_patch = reference.lerp(patch, 1 - config.max_shrinkage)
        reduced_margins = self._problem.compute_margins(smallest_patch, self.views[indices])
        margin_drop = max(float((self.margins[indices] - reduced_margins).mean()), excess_margin)
        return reference.lerp(patch, 1 - config.max_shrinkage * excess_margin / margin_drop)

    def estimate_cost(self) -> float:
        """Return the duration of the first `measure_margins`, in gradient steps."""
        config = self._config
        return (
            0
            if config.mode == "max_margin"
            else (config.validation.view_cost * config.validation.view_count)
        )

    def state_dict(self) -> dict[str, Any]:
        return {"views": None if self.views is None else vars(self.views), "margins": self.margins}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.views = None if state["views"] is None else TransformParams(**state["views"])
        self.margins = state["margins"]
