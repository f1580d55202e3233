"""The feedback loop that trades the attack success rate against similarity."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from physpatch.patch.config import ControllerConfig

MIN_DISTANCE = 1e-4  # keeps logarithms finite at the artwork, where the distance is 0


class DistortionController:
    """Sets the distance that the optimiser projects onto, from the margins of recent views."""

    def __init__(self, config: ControllerConfig, initial_target: float) -> None:
        self.config = config
        self.target_distance = initial_target
        self.distance_limit = math.inf  # the distance at which the SSIM falls to `min_ssim`
        self._observations: list[tuple[float, float]] = []  # (margin, distance) of recent views

    @property
    def is_target_at_limit(self) -> bool:
        """Whether `min_ssim` prevents the target from growing."""
        return self.target_distance > self.config.limit_fraction * self.distance_limit

    def set_target(self, distance: float) -> None:
        """Set the target to `distance`, clamped to its minimum and to `distance_limit`."""
        self.target_distance = min(max(distance, self.config.min_target), self.distance_limit)

    def update_limit(self, distance: float, ssim: float, min_ssim: float) -> None:
        """Estimate the distance at `min_ssim` from one patch's `distance` and `ssim`.

        The distance is nearly proportional to 1 - SSIM, so the estimate is linear.
        """
        config = self.config
        slope = (distance + config.distance_offset) / (1 - ssim + config.dissimilarity_offset)
        self.distance_limit = max(slope * (1 - min_ssim), MIN_DISTANCE)
        self.set_target(self.target_distance)

    def record_margins(self, margins: Sequence[float], distance: float) -> None:
        """Store the `margins` of views that were not replayed, for a patch at `distance`."""
        self._observations += [(margin, max(distance, MIN_DISTANCE)) for margin in margins]
        self._observations = self._observations[-2 * self.config.margin_window :]

    def update_target(self, success_rate: float, log_step_range: tuple[float, float]) -> None:
        """Move the target towards the distance that `success_rate` requires.

        Args:
            success_rate: The setpoint: the fraction of margins that must be positive.
            log_step_range: The largest decrease (negative) and increase of the log target.
        """
        config = self.config
        # The margins rise quickly at first, so only the later half of the observations is used.
        margins, distances = np.array(self._observations[len(self._observations) // 2 :]).T
        # The quantile that must be positive is more informative than a count of failures.
        log_growth = self.estimate_log_growth(np.quantile(margins, 1 - success_rate), margins.std())
        if log_growth < 0:  # A target far above the distance would take long to become binding.
            self.set_target(min(self.target_distance, config.max_headroom * distances[-1]))

        # The margins were measured at earlier distances. Applying the correction to those
        # distances, not to the current target, compensates for the delay and prevents oscillation.
        log_error = np.log(distances / self.target_distance).mean() + log_growth
        if log_error * log_growth > 0:  # Otherwise the target has already moved far enough.
            log_step = np.clip(config.gain * log_error, *log_step_range)
            self.set_target(float(self.target_distance * math.exp(log_step)))

    def estimate_log_growth(self, margin: float, margin_std: float) -> float:
        """Return the increase in log distance that would raise `margin` to 0."""
        config = self.config
        error = -margin / (margin_std + config.margin_std_offset)
        return config.log_distance_per_std * float(
            np.clip(error, -config.max_error, config.max_error)
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "target_distance": float(self.target_distance),
            "distance_limit": self.distance_limit,
            "observations": list(self._observations),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.target_distance = state["target_distance"]
        self.distance_limit = state["distance_limit"]
        self._observations = list(state["observations"])
