"""The optimisers on `ThresholdProblem`, whose optimum is known."""

import io
from dataclasses import replace
from itertools import count

import pytest
import torch

from physpatch.patch import time_budget
from physpatch.patch.batch_size import adapt_config_to_batch_size
from physpatch.patch.config import OptimizerConfig, PaperConfig
from physpatch.patch.optimizer import PatchOptimizer
from physpatch.patch.paper import PaperOptimizer
from physpatch.patch.validation import compute_margin_quantile
from tests.support.schedules import SHORT_CONFIG
from tests.support.threshold_problem import ThresholdProblem

CONFIG = OptimizerConfig()
RESUME_CONFIG = replace(SHORT_CONFIG, paper=PaperConfig(steps=12))


@pytest.fixture(autouse=True)
def one_second_steps(monkeypatch):
    monkeypatch.setattr(time_budget, "perf_counter", count().__next__)


def create_optimizer(config, optimizer_class=PatchOptimizer, initial_mean=0.0, seed=0):
    problem = ThresholdProblem()
    generator = torch.Generator().manual_seed(seed)
    return optimizer_class(problem, config, problem.reference + initial_mean, generator)


def create_optimizer_at_validation(patch_mean):
    """Return an optimiser whose next step is the validation of a uniform patch."""
    optimizer = create_optimizer(CONFIG, initial_mean=patch_mean)
    optimizer.stage = "validate"
    optimizer.progress = 1
    return optimizer


def run_to_completion(optimizer):
    while not optimizer.is_finished:
        optimizer.step()
    return optimizer.get_result()


def serialize_and_load(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def assert_results_equal(result, expected):
    assert torch.equal(result.patch, expected.patch)
    assert result.step_count == expected.step_count
    assert result.validation_margin == expected.validation_margin
    assert result.history == expected.history


@pytest.mark.parametrize("batch_size", [2, 32])
@pytest.mark.parametrize("success_rate", [0.6, 0.95])
def test_optimizer_finds_smallest_perturbation_that_meets_success_rate(success_rate, batch_size):
    config = adapt_config_to_batch_size(
        OptimizerConfig(target_success_rate=success_rate), batch_size
    )
    result = run_to_completion(create_optimizer(config))
    assert result.stop_reason == "converged"
    achieved_rate = 10 * (float(result.patch.mean()) - 0.2)
    # Up to half of the allowed failure rate is reserved for sampling error.
    assert success_rate <= achieved_rate <= (1 + success_rate) / 2 + 0.06


def test_passed_validation_shrinks_perturbation_and_finishes():
    optimizer = create_optimizer_at_validation(0.32)
    optimizer.step()
    assert optimizer.get_result().patch.mean() == pytest.approx(0.2965, abs=0.003)


def test_retries_end_when_validation_margin_stops_improving():
    optimizer = create_optimizer_at_validation(0.27)
    optimizer.step()
    optimizer.patch = optimizer.problem.reference + 0.26
    optimizer.stage = "validate"
    optimizer.step()
    assert (optimizer.retry_count, optimizer.is_finished) == (1, True)


def test_failed_validation_retries_with_larger_target_distance():
    optimizer = create_optimizer_at_validation(0.27)
    optimizer.step()
    assert optimizer.stage == "attack"
    assert optimizer.controller.target_distance > 0.27**2


def test_second_validation_evaluates_subset_and_matches_full_evaluation():
    optimizer = create_optimizer_at_validation(0.27)
    optimizer.step()
    problem = optimizer.problem
    optimizer.patch = problem.reference + 0.29
    optimizer.stage = "validate"
    optimizer.step()
    view_count = CONFIG.validation.view_count
    assert problem.evaluated_view_counts == [view_count, view_count // 4]
    all_margins = problem.compute_margins(optimizer.patch, optimizer.validator.views)
    expected = compute_margin_quantile(all_margins, CONFIG)
    assert optimizer.validation_margin == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("max_seconds", [15, 60])
def test_time_limit_is_respected_and_prioritizes_success(max_seconds):
    result = run_to_completion(create_optimizer(OptimizerConfig(max_seconds=max_seconds)))
    assert result.stop_reason == "time limit"
    assert 0.7 * max_seconds < result.step_count <= max_seconds
    assert result.patch.mean() > 0.29


def test_min_ssim_takes_precedence_over_success_rate():
    result = run_to_completion(create_optimizer(OptimizerConfig(min_ssim=1 - 0.25**2)))
    assert 0.24 < result.patch.mean() <= 0.25


@pytest.mark.parametrize("optimizer_class", [PatchOptimizer, PaperOptimizer])
def test_resuming_from_state_dict_of_any_stage_reproduces_result(optimizer_class):
    optimizer = create_optimizer(RESUME_CONFIG, optimizer_class)
    states = []
    while not optimizer.is_finished:
        optimizer.step()
        states.append(optimizer.state_dict())
    last_state_by_stage = {state["stage"]: state for state in states[:-1]}
    for state in states[3], *last_state_by_stage.values(), states[-1]:
        resumed = create_optimizer(RESUME_CONFIG, optimizer_class, seed=1)
        resumed.load_state_dict(serialize_and_load(state))
        assert_results_equal(run_to_completion(resumed), optimizer.get_result())


@pytest.mark.parametrize("optimizer_class", [PatchOptimizer, PaperOptimizer])
def test_interrupted_step_is_rolled_back(optimizer_class):
    """Every step is interrupted once, after it has modified the state and before it completes."""

    def raise_interrupt():
        raise KeyboardInterrupt

    expected = run_to_completion(create_optimizer(RESUME_CONFIG, optimizer_class))
    optimizer = create_optimizer(RESUME_CONFIG, optimizer_class)
    interrupted_states = []
    while not optimizer.is_finished:
        previous_patch = optimizer.export_patch()
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(optimizer.time_budget, "measure_interval", raise_interrupt)
            with pytest.raises(KeyboardInterrupt):
                optimizer.step()
        assert not optimizer.is_finished
        assert torch.equal(optimizer.export_patch(), previous_patch)
        interrupted_states.append(optimizer.state_dict())
        optimizer.step()
    assert_results_equal(optimizer.get_result(), expected)

    resumed = create_optimizer(RESUME_CONFIG, optimizer_class)
    resumed.load_state_dict(serialize_and_load(interrupted_states[-8]))
    assert_results_equal(run_to_completion(resumed), expected)


def test_get_result_before_completion_and_step_after_completion_raise():
    optimizer = create_optimizer(RESUME_CONFIG, PaperOptimizer)
    with pytest.raises(RuntimeError, match="stage='paper'"):
        optimizer.get_result()
    run_to_completion(optimizer)
    with pytest.raises(RuntimeError, match="stop_reason='step limit'"):
        optimizer.step()
