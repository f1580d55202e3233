import math
from types import SimpleNamespace

import pytest
import torch

from physpatch.patch.config import OptimizerConfig
from physpatch.patch.scheduling import run_job
from physpatch.patch.size_search import (
    TARGETED_SEARCH,
    configure_restarts,
    measure_critical_widths,
    search_width,
)


@pytest.mark.parametrize(("required_mm", "expected_mm"), [(45, 45), (130, 130), (400, math.inf)])
def test_search_width_converges_to_required_width(required_mm, expected_mm):
    """The margin is linear in log width, and a probe's margin is one logit lower."""
    optimized_widths = []

    def optimize_patch(width_mm, config, *_):
        yield from ()
        optimized_widths.append(width_mm)
        margin = 14 * math.log(width_mm / required_mm)
        if config.mode == "probe":
            margin -= 1
        return SimpleNamespace(validation_margin=margin, patch="patch")

    def measure_widths(patch, width_mm):
        return torch.full((2, 8), expected_mm)

    config = OptimizerConfig(min_ssim=0.75)
    job = search_width(optimize_patch, measure_widths, config, 80, (5, 160), TARGETED_SEARCH)
    trials = run_job(job)
    assert trials[-1].width_mm == expected_mm
    assert optimized_widths[-1] == pytest.approx(min(required_mm, 160), rel=0.15)


@pytest.mark.parametrize(("max_mm", "expected_warm_up_mm"), [(160, 108), (90, 90)])
def test_each_restart_continues_its_own_wider_patch(max_mm, expected_warm_up_mm):
    """The probes' margin is their target at 80 mm, and 80 * exp(0.3) is 108."""
    calls = {}

    def optimize_patch(width_mm, _config, initial_patch, name, _time_fraction):
        yield from ()
        calls[name] = width_mm, initial_patch
        return SimpleNamespace(validation_margin=TARGETED_SEARCH.probe_margin, patch=name)

    def measure_widths(patch, width_mm):
        return torch.full((2, 8), 80.0)

    search_config = configure_restarts(TARGETED_SEARCH, 3)
    config = OptimizerConfig(min_ssim=0.75)
    job = search_width(optimize_patch, measure_widths, config, 80, (5, max_mm), search_config)
    assert [trial.result.patch for trial in run_job(job)] == ["search 0", "search 1", "search 2"]
    for index in range(3):
        assert calls[f"warm-up {index}"] == (expected_warm_up_mm, None)
        assert calls[f"search {index}"] == (80, f"warm-up {index}")


@pytest.mark.parametrize(
    ("restart_widths_mm", "expected_widths_mm", "expected_optimized_mm"),
    [
        ([80, 85, 92], [80, 85, 92], [80, 80, 80]),
        ([80, math.inf, 81, 82], [80, 81, 82], [80, 80, 88, 88]),
        ([80, 130, 140, 120, 150], [80, 130, 120], [80, 80, 88, 88, 88]),
    ],
)
def test_up_to_two_failed_restarts_are_replaced_at_larger_width(
    restart_widths_mm, expected_widths_mm, expected_optimized_mm
):
    remaining_widths = list(restart_widths_mm)
    optimized_mm = []

    def optimize_patch(width_mm, _config, _initial_patch, name, _time_fraction):
        yield from ()
        if name.startswith("search"):
            optimized_mm.append(width_mm)
        return SimpleNamespace(validation_margin=TARGETED_SEARCH.probe_margin, patch="patch")

    def measure_widths(patch, width_mm):
        return torch.full((2, 8), float(remaining_widths.pop(0)))

    search_config = configure_restarts(TARGETED_SEARCH, 3)
    config = OptimizerConfig(min_ssim=0.75)
    job = search_width(optimize_patch, measure_widths, config, 80, (5, 160), search_config)
    assert [trial.width_mm for trial in run_job(job)] == expected_widths_mm
    assert optimized_mm == expected_optimized_mm


def test_critical_widths_match_zero_crossings_and_are_censored_at_limits():
    crossings_mm = torch.tensor([4, 23, 59, 61, 149, 300.0])

    def compute_margins(width_mm, indices):
        return 3 * (width_mm / crossings_mm[indices]).log()

    widths = measure_critical_widths(
        compute_margins, 6, start_mm=60, limits_mm=(10, 160), log_step=0.25
    )
    assert widths.tolist() == pytest.approx([10, 23, 59, 61, 149, math.inf], rel=1e-4)


def test_only_views_with_lowest_margins_are_measured_at_other_widths():
    crossings_mm = torch.tensor([30, 70, 40, 55.0])
    evaluated_indices = []

    def compute_margins(width_mm, indices):
        evaluated_indices.append(indices.tolist())
        return (width_mm / crossings_mm[indices]).log()

    widths = measure_critical_widths(compute_margins, 4, 60, (10, 160), 0.25, measured_fraction=0.5)
    assert widths.tolist() == pytest.approx([10, 70, 10, 55], rel=1e-4)
    assert evaluated_indices == [[0, 1, 2, 3], [3], [1]]
