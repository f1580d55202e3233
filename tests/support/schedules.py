"""Fixtures that make patch optimisation deterministic and short."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import count

import pytest

from physpatch.patch import methods, scoring, time_budget
from physpatch.patch.config import OptimizerConfig, ScheduleConfig, ValidationConfig
from physpatch.patch.time_budget import TimeBudget

STEPS_PER_SECOND = 100
SHORT_CONFIG = OptimizerConfig(
    schedule=ScheduleConfig(min_steps=60, max_steps=90),
    validation=ValidationConfig(view_count=32),
)


@contextmanager
def use_short_schedule() -> Iterator[None]:
    """Shorten the schedule and the validation of every optimisation."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(methods, "DEFAULT_CONFIG", SHORT_CONFIG)
        yield


@contextmanager
def use_minimal_schedule() -> Iterator[None]:
    """Skip every gradient step, as if the time limit had expired, and score few views."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(TimeBudget, "estimate_remaining_steps", lambda self: 0)
        monkeypatch.setattr(scoring, "SCORED_VIEWS", 16)
        monkeypatch.setattr("physpatch.runs.optimization.VALIDATION_VIEWS", 8)
        yield


@pytest.fixture(scope="session", autouse=True)
def fake_clock():
    """Make every optimiser step take 10 ms, so that time limits act equally on any machine."""
    # Differences of floats would be rounded differently after each earlier test.
    timestamps = (Fraction(tick, STEPS_PER_SECOND) for tick in count())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(time_budget, "perf_counter", lambda: next(timestamps))
        yield


@pytest.fixture(scope="module")
def short_schedule():
    """For tests that need a working patch, but whose subject is not the optimiser."""
    with use_short_schedule():
        yield


@pytest.fixture
def minimal_schedule():
    """For tests that need a complete run, but not a working patch."""
    with use_minimal_schedule():
        yield
