"""Timing an optimisation, and deciding how much of its schedule fits into `max_seconds`."""

import math
from collections.abc import Mapping
from time import perf_counter
from typing import Any

TIMING_WINDOW = 50  # The mean step duration becomes an EMA after this many steps.


class TimeBudget:
    """Converts a time limit into a number of gradient steps.

    All costs are multiples of a step's measured duration, so the same rules hold on any hardware.
    """

    def __init__(self, max_seconds: float) -> None:
        self.max_seconds = max_seconds
        self.elapsed_seconds = 0.0  # since the optimisation was started or resumed
        self.step_seconds = 0.0  # the mean duration of a gradient step
        self.is_time_limited = False  # whether the limit shortens the schedule
        self._timed_step_count = 0
        self._last_timestamp: float | None = None

    def start_timer(self) -> None:
        """Start timing from 0, unless the timer is running. A resumed run gets the full limit."""
        if self._last_timestamp is None:
            self.elapsed_seconds = 0.0
            self._last_timestamp = perf_counter()

    def measure_interval(self) -> float:
        """Return the seconds since the previous call, or since the timer was started."""
        assert self._last_timestamp is not None
        previous_timestamp = self._last_timestamp
        self._last_timestamp = perf_counter()
        return self._last_timestamp - previous_timestamp

    def record_step(self, seconds: float, *, is_gradient_step: bool) -> None:
        """Add `seconds` to the elapsed time, and for a gradient step to the mean duration."""
        self.elapsed_seconds += seconds
        if is_gradient_step:
            self._timed_step_count += 1
            window = min(self._timed_step_count, TIMING_WINDOW)
            self.step_seconds += (seconds - self.step_seconds) / window

    def estimate_remaining_steps(self) -> float:
        """Return how many more gradient steps fit. Before the first one, that is infinite."""
        if not self.step_seconds:
            return math.inf
        return (self.max_seconds - self.elapsed_seconds) / self.step_seconds

    def state_dict(self) -> dict[str, Any]:
        return {
            "elapsed_seconds": self.elapsed_seconds,
            "step_seconds": self.step_seconds,
            "is_time_limited": self.is_time_limited,
            "timed_step_count": self._timed_step_count,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`, and stop the timer until `start_timer` is next called."""
        self.elapsed_seconds = state["elapsed_seconds"]
        self.step_seconds = state["step_seconds"]
        self.is_time_limited = state["is_time_limited"]
        self._timed_step_count = state["timed_step_count"]
        self._last_timestamp = None
