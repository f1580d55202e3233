"""The sequence of optimisations in one run, which share a time limit.

A run may optimise a reference patch without the defence, search for the patch's width, and
repeat either without its infeasible photos. None of these steps reads the test split.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from physpatch.eot.params import TransformParams
from physpatch.eot.pipeline import EOTPipeline
from physpatch.eot.printer import use_typical_print
from physpatch.imaging.artwork import Artwork
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import Objective
from physpatch.patch.base import BaseOptimizer, OptimizationResult, Steps
from physpatch.patch.config import OptimizerConfig
from physpatch.patch.methods import PatchMethod
from physpatch.patch.problem import compute_view_margins, prepare_patch
from physpatch.patch.size_search import (
    TARGETED_SEARCH,
    UNTARGETED_SEARCH,
    SizeSearchConfig,
    Trial,
    configure_restarts,
    measure_critical_widths,
    search_width,
)
from physpatch.runs.inputs import RunInputs

log = logging.getLogger(__name__)

VALIDATION_VIEWS = 64
MIN_VIEWS_PER_PHOTO = 4
VALIDATION_SEED = 0  # This is not the run's seed, so that two audits of a photo share their views.
UNDEFENDED_TIME_FRACTION = 0.25  # The reference patch gets this fraction of the remaining time.
MIN_TIME_LIMIT_S = 1e-3
# A photo is infeasible if the patch's success rate on it is below `MAX_INFEASIBLE_RATE`, while the
# mean rate on the other photos is within `MAX_FEASIBLE_SHORTFALL` of the target.
MAX_INFEASIBLE_RATE = 0.05
MAX_FEASIBLE_SHORTFALL = 0.15
MAX_INFEASIBLE_FRACTION = 1 / 3  # One photo may be infeasible even if it exceeds this fraction.


class OptimizerDriver(Protocol):
    """The loop around an optimiser, which may add checkpoints, progress or a callback."""

    def __call__(
        self, optimizer: BaseOptimizer, name: str, width_mm: float | None
    ) -> Steps[OptimizationResult]:
        """Run `optimizer` to completion.

        Args:
            name: Identifies the optimisation within its run.
            width_mm: The patch's width during a size search, and otherwise None.
        """


@dataclass(frozen=True)
class PatchOutcome:
    """The final patch of a run.

    Attributes:
        inputs: The run's inputs at the selected width, with the infeasible photos marked.
        result: The optimisation that produced the patch.
        trials: The full optimisations of the size search. It is empty if the width is fixed.
    """

    inputs: RunInputs
    result: OptimizationResult
    trials: list[Trial]


class OptimizationRunner:
    """Runs the optimisations that produce one patch.

    Args:
        model: The result of `prepare_gradients`.
    """

    def __init__(
        self,
        method: PatchMethod,
        model: Ensemble,
        objective: Objective[Any],
        run_optimizer: OptimizerDriver,
    ) -> None:
        self._method = method
        self._model = model
        self._objective = objective
        self._run_optimizer = run_optimizer
        self._results: list[OptimizationResult] = []

    def optimize_patch(self, inputs: RunInputs) -> Steps[PatchOutcome]:
        """Return the final patch. Its step count and seconds are totals over all optimisations."""
        outcome = yield from self._optimize_on_training_photos(inputs, name_prefix="")
        if inputs.policy.exclude_infeasible_photos:
            infeasible_indices = self._find_infeasible_photos(outcome)
            if infeasible_indices:
                names = ", ".join(inputs.backgrounds[index].name for index in infeasible_indices)
                log.info("No patch works on %s. Optimising again on the other photos.", names)
                inputs = inputs.mark_infeasible_photos(infeasible_indices)
                outcome = yield from self._optimize_on_training_photos(
                    inputs, name_prefix="feasible "
                )
        return replace(outcome, result=self._add_totals(outcome.result))

    def _add_totals(self, final_result: OptimizationResult) -> OptimizationResult:
        """Return `final_result` with the steps, seconds and time limit of all optimisations."""
        is_time_limited = any(
            result.stop_reason == "time limit" or result.is_time_limited for result in self._results
        )
        return replace(
            final_result,
            step_count=sum(result.step_count for result in self._results),
            total_seconds=sum(result.total_seconds for result in self._results),
            stop_reason="time limit" if is_time_limited else final_result.stop_reason,
        )

    def _optimize_on_training_photos(
        self, inputs: RunInputs, name_prefix: str
    ) -> Steps[PatchOutcome]:
        settings = inputs.settings
        config = self._method.create_config(self._model, settings.least_likeness)
        if settings.max_size_mm:
            return (yield from self._search_size(inputs, name_prefix, config, settings.max_size_mm))

        undefended_model = self._model.undefended
        if undefended_model and not inputs.previous_patch:
            log.info("Optimising a reference patch for the model without its defence.")
            reference = yield from self._run_optimization(
                inputs,
                undefended_model,
                name_prefix,
                settings.size_mm,
                config,
                initial_patch=None,
                name="old",
                time_fraction=UNDEFENDED_TIME_FRACTION,
            )
            inputs = replace(inputs, previous_patch=reference.patch)
        result = yield from self._run_optimization(
            inputs,
            self._model,
            name_prefix,
            settings.size_mm,
            config,
            initial_patch=inputs.previous_patch,
            name="search",
            time_fraction=1,
        )
        return PatchOutcome(inputs, result, trials=[])

    def _search_size(
        self, inputs: RunInputs, name_prefix: str, config: OptimizerConfig, max_size_mm: float
    ) -> Steps[PatchOutcome]:
        search_config = UNTARGETED_SEARCH if self._objective.target is None else TARGETED_SEARCH
        search_config = configure_restarts(search_config, inputs.policy.restart_count)
        config = replace(config, limits_worst_region=inputs.policy.limit_worst_region)
        limits_mm = inputs.min_width_mm, max_size_mm
        trials = yield from search_width(
            partial(self._run_optimization, inputs, self._model, name_prefix),
            partial(self._measure_critical_widths, inputs, limits_mm, search_config),
            config,
            inputs.settings.size_mm,
            limits_mm,
            search_config,
        )
        # Among trials with equal widths, the last one is selected.
        best_trial = min(reversed(trials), key=lambda trial: trial.width_mm)
        width_mm = min(best_trial.width_mm, max_size_mm)
        width_mm = math.ceil(width_mm) if inputs.policy.round_width_up else round(width_mm)
        inputs = inputs.resize_patch(min(width_mm, max_size_mm))
        return PatchOutcome(inputs, best_trial.result, trials)

    def _run_optimization(
        self,
        inputs: RunInputs,
        model: Ensemble,
        name_prefix: str,
        width_mm: float,
        config: OptimizerConfig,
        initial_patch: Artwork | None,
        name: str,
        time_fraction: float,
    ) -> Steps[OptimizationResult]:
        """Optimise one patch at `width_mm`.

        Args:
            initial_patch: The patch to warm-start from, or None to start from the artwork.
            name: With `name_prefix`, this names the checkpoint and seeds the generator.
            time_fraction: The fraction of the run's remaining time that this optimisation gets.
        """
        eot = inputs.resize_patch(width_mm).build_training_eot(model.device)
        problem = self._method.create_problem(
            inputs.artwork,
            eot,
            model,
            self._objective,
            measure_on_print=bool(inputs.settings.judged_on_print),
        )
        remaining_s = config.max_seconds - sum(result.elapsed_seconds for result in self._results)
        config = replace(config, max_seconds=max(time_fraction * remaining_s, MIN_TIME_LIMIT_S))
        generator = inputs.make_generator(name_prefix + name)
        optimizer = self._method.create_optimizer(problem, config, initial_patch, generator)
        result = yield from self._run_optimizer(
            optimizer, name_prefix + name, width_mm if inputs.resizer else None
        )
        self._results.append(result)
        return result

    def _compute_validation_margins(
        self, inputs: RunInputs, patch: Artwork, width_mm: float, view_indices: Tensor | slice
    ) -> Tensor:
        """Return the margins at `view_indices`. An index denotes the same view at every width."""
        eot = inputs.resize_patch(width_mm).build_training_eot(self._model.device)
        views = use_typical_print(_sample_validation_views(eot), eot.ranges)
        patch_rgba = prepare_patch(patch, eot, self._model)
        return compute_view_margins(
            self._model, self._objective, eot, patch_rgba, views[view_indices]
        )

    def _measure_critical_widths(
        self,
        inputs: RunInputs,
        limits_mm: tuple[float, float],
        search_config: SizeSearchConfig,
        patch: Artwork,
        width_mm: float,
    ) -> Tensor:
        """Return `(photos, views)` widths, with the training photos in their input order."""
        eot = inputs.build_training_eot(self._model.device)
        view_count = len(_sample_validation_views(eot))
        compute_margins = partial(self._compute_validation_margins, inputs, patch)
        widths = measure_critical_widths(
            compute_margins,
            view_count,
            width_mm,
            limits_mm,
            search_config.measurement_log_step,
            search_config.measured_fraction + 1 - inputs.settings.search.success,
        )
        return eot.sampler.group_by_photo(widths)

    def _find_infeasible_photos(self, outcome: PatchOutcome) -> list[int]:
        """Return the indices of the few photos, if any, that alone cause a missed target rate."""
        inputs, result = outcome.inputs, outcome.result
        if outcome.trials:
            is_target_met = any(trial.width_mm < math.inf for trial in outcome.trials)
        else:
            is_target_met = result.validation_margin > 0
        if is_target_met or result.stop_reason == "time limit" or self._method.is_paper_preset:
            return []

        eot = inputs.build_training_eot(self._model.device)
        margins = self._compute_validation_margins(
            inputs, result.patch, inputs.settings.size_mm, slice(None)
        )
        photo_rates = (eot.sampler.group_by_photo(margins) > 0).float().mean(1)
        target_rate = inputs.settings.search.success
        is_infeasible = photo_rates < MAX_INFEASIBLE_RATE
        max_count = max(MAX_INFEASIBLE_FRACTION * len(photo_rates), 1)
        if (
            is_infeasible.sum() > max_count
            or is_infeasible.all()
            or photo_rates.mean() >= target_rate
            or photo_rates[~is_infeasible].mean() < target_rate - MAX_FEASIBLE_SHORTFALL
        ):
            return []
        rendered_indices = sorted(eot.backgrounds.renderable_indices)
        photo_indices = torch.tensor(inputs.training_indices)[rendered_indices]
        return list(photo_indices[is_infeasible].tolist())


def _sample_validation_views(eot: EOTPipeline) -> TransformParams:
    return eot.sampler.sample_per_photo(VALIDATION_VIEWS, MIN_VIEWS_PER_PHOTO, VALIDATION_SEED)
