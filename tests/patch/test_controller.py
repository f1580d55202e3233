import math

import numpy as np
import pytest
from scipy.stats import norm

from physpatch.patch.config import ControllerConfig
from physpatch.patch.controller import DistortionController

CONFIG = ControllerConfig()


@pytest.fixture
def controller():
    return DistortionController(CONFIG, initial_target=0.3)


@pytest.mark.parametrize("success_rate", [0.5, 0.9])
def test_target_converges_to_distance_that_meets_success_rate(controller, success_rate):
    """Margins are normal with mean 2 log(distance / 0.5), so the required distance is known."""
    generator = np.random.default_rng(0)
    targets = []
    for _ in range(1500):
        distance = controller.target_distance
        margin = 2 * math.log(distance / 0.5) + generator.normal()
        controller.record_margins([margin], distance)
        controller.update_target(success_rate, (-0.01, 0.01))
        targets.append(controller.target_distance)
    expected = 0.5 * math.exp(norm.ppf(success_rate) / 2)
    assert np.mean(targets[500:]) == pytest.approx(expected, rel=0.08)


def test_success_lowers_nonbinding_target_to_near_patch_distance(controller):
    controller.set_target(10)
    controller.record_margins([1.0, 2.0], distance=0.5)
    controller.update_target(0.9, (0, 0))
    assert controller.target_distance == pytest.approx(0.6)


def test_target_cannot_exceed_limit_from_min_ssim(controller):
    controller.update_limit(distance=0.4, ssim=0.8, min_ssim=0.9)
    controller.set_target(10)
    assert controller.target_distance == pytest.approx(0.2, rel=0.02)
    assert controller.is_target_at_limit
