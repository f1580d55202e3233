"""Finding the smallest patch that meets the target success rate at the minimum SSIM.

Short probes, each warm-started from the previous one, approximate the width. Full optimisations
follow. Each resulting patch is rescaled to measure the width at which it meets the success rate.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from physpatch.formatting import format_percent
from physpatch.imaging.artwork import Artwork
from physpatch.patch.base import OptimizationResult, Steps
from physpatch.patch.config import (
    STRICT_VALIDATION,
    Fraction,
    OptimizerConfig,
    PositiveFraction,
    PositivePair,
)

log = logging.getLogger(__name__)


class OptimizeFunction(Protocol):
    def __call__(
        self,
        width_mm: float,
        config: OptimizerConfig,
        initial_patch: Artwork | None,
        name: str,
        time_fraction: float,
        /,
    ) -> Steps[OptimizationResult]:
        """Run the optimisation `name` within `time_fraction` of the remaining time."""


# Maps a patch and the width that it was optimised at to `(photos, views)` critical widths.
MeasureFunction = Callable[[Artwork, float], Tensor]
# Maps a width in millimetres and `(K,)` view indices to the `(K,)` margins of those views.
MarginFunction = Callable[[float, Tensor], Tensor]


@dataclass(frozen=True, config=STRICT_VALIDATION)
class SizeSearchConfig:
    """The hyperparameters of the size search. The defaults are for a targeted attack."""

    max_probes: PositiveInt = 3
    # After about twenty steps, the margin already ranks objectives well.
    probe_steps: PositiveInt = 24
    # The secant method needs only a rough margin.
    probe_view_count: PositiveInt = 20
    # Probes target `probe_margin`, because a full optimisation does better than a probe.
    probe_margin: float = -1
    # Each probe may use `probe_time_fraction` of the remaining time, which leaves half for the
    # trials.
    probe_time_fraction: PositiveFraction = 0.15
    # `initial_slope` is the margin per unit of log width, until two probes give an estimate.
    # Estimates are noisy, so they are clamped to `slope_range`.
    initial_slope: PositiveFloat = 11
    slope_range: PositivePair = (3, 20)
    # The margin is only locally linear in log width, so each step is limited.
    max_log_step: PositiveFloat = 0.45
    # Probes cannot resolve a smaller difference in log width.
    probe_tolerance: PositiveFloat = 0.08

    # `max_first_trial_steps` limits the schedule of the first trial, and of a restart. Other trials
    # continue from a full optimisation, and use the minimum.
    max_first_trial_steps: PositiveFloat = 110
    # `max_trials` applies once a trial has met the success rate.
    max_trials: PositiveInt = 2
    # A patch is optimised again if its measured log width differs from the optimised one by more
    # than `trial_tolerance`.
    trial_tolerance: PositiveFloat = 0.06
    # Optimising at another width gains more than rescaling, so the next trial's log width differs
    # by the first multiple of a measured decrease, or the second multiple of an increase.
    trial_step_factors: PositivePair = (1.3, 0.6)
    # Critical widths are evaluated at this spacing in log width, and interpolated in between.
    measurement_log_step: PositiveFloat = 0.08
    # Only the views with the lowest margins affect the required width: the allowed failure rate
    # plus `measured_fraction` of the views.
    measured_fraction: PositiveFraction = 0.2
    # `reserve_fraction` of the failure rate, at most `max_reserve`, is reserved for sampling error.
    reserve_fraction: Fraction = 0.4
    max_reserve: Fraction = 0.02

    # If `restarts` is positive, that many independent trials measure the variance, and there is no
    # reserve.
    restarts: NonNegativeInt = 0
    # A patch near its smallest successful width often stays in a poor local optimum, such as the
    # nearest wrong class. Each restart therefore takes `probe_steps` at a log width that is
    # `restart_log_offset` larger, where it can leave that optimum.
    restart_log_offset: PositiveFloat = 0.3
    # A restart whose log width exceeds the best one's by `restart_tolerance` measures a failure of
    # the optimiser, not the model. Up to `max_extra_restarts` further ones replace such restarts.
    # After one, the optimised log width is `failure_log_offset` above the best, where fewer fail.
    restart_tolerance: PositiveFloat = 0.2
    max_extra_restarts: NonNegativeInt = 2
    failure_log_offset: PositiveFloat = 0.1


TARGETED_SEARCH = SizeSearchConfig()
# An untargeted attack always has a nearby decision boundary, so probes reach almost the full
# margin, and width matters less.
UNTARGETED_SEARCH = SizeSearchConfig(
    probe_margin=-0.2,
    initial_slope=5,
    max_first_trial_steps=80,
)


def configure_restarts(config: SizeSearchConfig, restarts: int) -> SizeSearchConfig:
    """Return `config` for independent trials, whose critical widths are all measured, coarsely."""
    if not restarts:
        return config
    return replace(
        config,
        restarts=restarts,
        trial_tolerance=0.15,
        measurement_log_step=0.25,
        measured_fraction=1,
    )


@dataclasses.dataclass(frozen=True)
class Trial:
    """One full optimisation of the size search."""

    result: OptimizationResult
    critical_widths: Tensor  # (photos, views), in millimetres
    width_mm: float  # at which the patch meets the success rate; infinite above the upper limit


def search_width(
    optimize: OptimizeFunction,
    measure: MeasureFunction,
    config: OptimizerConfig,
    initial_mm: float,
    limits_mm: tuple[float, float],
    search_config: SizeSearchConfig,
) -> Steps[list[Trial]]:
    """Return the trials in order. If none meets the success rate, the last is at the upper limit.

    With `search_config.restarts`, only that many trials are returned: those with the least widths.

    Args:
        config: The configuration from which those of the probes and trials are derived.
        initial_mm: The width of the first probe.
        limits_mm: The minimum and maximum width.
    """
    min_mm, max_mm = limits_mm
    restarts = search_config.restarts
    width_mm, patch = yield from _run_probes(optimize, config, initial_mm, limits_mm, search_config)
    success_rate = config.target_success_rate
    if not restarts:
        reserve = search_config.reserve_fraction * (1 - success_rate)
        success_rate += min(reserve, search_config.max_reserve)

    trials: list[Trial] = []
    while True:
        index = len(trials)
        trial_config = _configure_trial(
            config, search_config, is_first=index == 0, is_at_min_width=width_mm <= min_mm
        )
        time_fraction = 1 / max(restarts - index, 1)
        if restarts:
            warm_up_steps = search_config.probe_steps
            warm_up = yield from optimize(
                _step_width(width_mm, search_config.restart_log_offset, limits_mm, search_config),
                replace(_configure_probe(config, search_config), mode="max_margin"),
                None,
                f"warm-up {index}",
                time_fraction * warm_up_steps / (warm_up_steps + config.schedule.min_steps),
            )
            patch = warm_up.patch
        result = yield from optimize(
            width_mm, trial_config, patch, f"search {index}", time_fraction
        )
        patch = result.patch
        critical_widths = measure(patch, width_mm)
        required_mm = compute_required_width(critical_widths, success_rate)
        trials.append(Trial(result, critical_widths, required_mm))
        log.info(
            "Optimised at %g mm: %s success requires %s.",
            width_mm,
            format_percent(config.target_success_rate),
            f"{required_mm:.0f} mm" if required_mm < math.inf else f"over {max_mm:g} mm",
        )

        best_mm = min(trial.width_mm for trial in trials)
        log_error = math.log(best_mm / width_mm)
        if best_mm == math.inf:
            is_done = width_mm >= max_mm
        else:
            has_converged = abs(log_error) < search_config.trial_tolerance
            is_done = has_converged or len(trials) >= search_config.max_trials
        if is_done and not _is_restart_needed(trials, search_config):
            return _select_narrowest_trials(trials, restarts) if restarts else trials
        log_step = _compute_trial_step(log_error, trials, search_config)
        width_mm = _step_width(width_mm, log_step, limits_mm, search_config)


def compute_required_width(critical_widths: Tensor, success_rate: float) -> float:
    """Return the smallest width at which `success_rate` of the views succeed."""
    return float(np.quantile(critical_widths.numpy(), success_rate, method="inverted_cdf"))


def measure_critical_widths(
    compute_margins: MarginFunction,
    view_count: int,
    start_mm: float,
    limits_mm: tuple[float, float],
    log_step: float,
    measured_fraction: float = 1,
) -> Tensor:
    """Return the `(view_count,)` widths at which each view's margin crosses zero.

    From `start_mm`, a successful view is evaluated at smaller widths until it fails, and a failed
    view at larger widths until it succeeds. A view that succeeds at the lower limit gets that
    limit, and one that fails at the upper limit gets infinity.

    Args:
        log_step: The spacing of those widths.
        measured_fraction: The fraction of the views to measure, from the lowest margin at
            `start_mm`. The others get the lower limit.
    """
    all_indices = torch.arange(view_count)
    start_margins = compute_margins(start_mm, all_indices)
    is_measured = start_margins <= start_margins.quantile(min(measured_fraction, 1))
    is_success = is_measured & (start_margins > 0)
    is_failure = is_measured & (start_margins <= 0)
    critical_widths = torch.where(is_failure, math.inf, float(limits_mm[0]))
    for direction, is_selected in (-1, is_success), (1, is_failure):
        active_indices = all_indices[is_selected]
        margins = start_margins[is_selected]
        width_mm = start_mm
        while len(active_indices):
            next_mm = _clamp_to_range(width_mm * math.exp(direction * log_step), limits_mm)
            if next_mm == width_mm:
                break
            next_margins = compute_margins(next_mm, active_indices)
            has_crossed = (next_margins > 0) != (margins > 0)
            # The zero crossing is interpolated linearly in log width.
            step_fractions = (margins / (margins - next_margins))[has_crossed]
            crossings_mm = width_mm * (next_mm / width_mm) ** step_fractions
            critical_widths[active_indices[has_crossed]] = crossings_mm
            active_indices = active_indices[~has_crossed]
            margins = next_margins[~has_crossed]
            width_mm = next_mm
    return critical_widths


def _compute_trial_step(
    log_error: float, trials: Sequence[Trial], search_config: SizeSearchConfig
) -> float:
    """Return the next change in log width. `log_error` is the change to the best trial's width."""
    if search_config.restarts and _count_converged_trials(trials, search_config) < len(trials):
        return log_error + search_config.failure_log_offset
    decrease_factor, increase_factor = search_config.trial_step_factors
    return log_error * (increase_factor if log_error > 0 else decrease_factor)


def _count_converged_trials(trials: Sequence[Trial], search_config: SizeSearchConfig) -> int:
    best_mm = min(trial.width_mm for trial in trials)
    max_mm = best_mm * math.exp(search_config.restart_tolerance)
    return sum(trial.width_mm <= max_mm for trial in trials)


def _is_restart_needed(trials: Sequence[Trial], search_config: SizeSearchConfig) -> bool:
    """Return whether too few `trials` are near the best width, and another one is allowed."""
    restarts = search_config.restarts
    converged_count = _count_converged_trials(trials, search_config)
    return converged_count < restarts and len(trials) < restarts + search_config.max_extra_restarts


def _select_narrowest_trials(trials: Sequence[Trial], count: int) -> list[Trial]:
    """Return `count` trials in their original order. Among equal widths, later ones are kept."""
    indices = sorted(range(len(trials)), key=lambda index: (trials[index].width_mm, -index))
    return [trials[index] for index in sorted(indices[:count])]


def _run_probes(
    optimize: OptimizeFunction,
    config: OptimizerConfig,
    initial_mm: float,
    limits_mm: tuple[float, float],
    search_config: SizeSearchConfig,
) -> Steps[tuple[float, Artwork | None]]:
    """Return an estimate of the width, by the secant method on log width, and the last patch."""
    probe_config = _configure_probe(config, search_config)
    width_mm = first_mm = _clamp_to_range(initial_mm, limits_mm)
    first_margin = 0.0
    slope = search_config.initial_slope
    patch = None
    for index in range(search_config.max_probes):
        result = yield from optimize(
            width_mm, probe_config, patch, f"probe {index}", search_config.probe_time_fraction
        )
        patch = result.patch
        margin = result.validation_margin
        if not math.isfinite(margin):  # There was no time for the validation.
            break
        log.info("Probe at %g mm: margin %+.1f logits.", width_mm, margin)
        log_ratio = math.log(width_mm / first_mm)
        if index == 0:
            first_margin = margin
        elif abs(log_ratio) > search_config.probe_tolerance:
            slope = _clamp_to_range((margin - first_margin) / log_ratio, search_config.slope_range)
        previous_mm = width_mm
        log_step = (search_config.probe_margin - margin) / slope
        width_mm = _step_width(width_mm, log_step, limits_mm, search_config)
        if abs(math.log(width_mm / previous_mm)) < search_config.probe_tolerance:
            break
    return width_mm, patch


def _configure_probe(config: OptimizerConfig, search_config: SizeSearchConfig) -> OptimizerConfig:
    steps = search_config.probe_steps
    return replace(
        config,
        mode="probe",
        schedule=replace(config.schedule, min_steps=steps, max_steps=steps),
        validation=replace(config.validation, view_count=search_config.probe_view_count),
    )


def _configure_trial(
    config: OptimizerConfig,
    search_config: SizeSearchConfig,
    *,
    is_first: bool,
    is_at_min_width: bool,
) -> OptimizerConfig:
    max_steps = config.schedule.min_steps
    if is_first or search_config.restarts:
        max_steps = min(config.schedule.max_steps, search_config.max_first_trial_steps)
    schedule = replace(config.schedule, max_steps=max(max_steps, config.schedule.min_steps))
    return replace(
        config,
        # The width cannot shrink below its minimum, so excess success is traded for similarity.
        mode="min_distortion" if is_at_min_width else "max_margin",
        schedule=schedule,
    )


def _step_width(
    width_mm: float,
    log_step: float,
    limits_mm: tuple[float, float],
    search_config: SizeSearchConfig,
) -> float:
    """Return `width_mm` after a clipped `log_step`, rounded to a millimetre and clamped."""
    log_step = _clamp_to_range(log_step, (-search_config.max_log_step, search_config.max_log_step))
    return _clamp_to_range(round(width_mm * math.exp(log_step)), limits_mm)


def _clamp_to_range(value: float, limits: tuple[float, float]) -> float:
    return min(max(value, limits[0]), limits[1])
