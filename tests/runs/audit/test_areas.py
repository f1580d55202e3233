"""Patch areas and their confidence intervals, against closed-form values."""

import numpy as np
import pytest
import torch

from physpatch.imaging.artwork import Artwork
from physpatch.runs.audit.areas import (
    compute_patch_area,
    estimate_area_interval,
    estimate_area_ratio,
)


def test_patch_area_excludes_transparent_pixels():
    alpha = torch.zeros(1, 1, 10, 20).index_fill(3, torch.arange(10), 1)
    half_transparent = Artwork(torch.zeros(1, 3, 10, 20), alpha, alpha)
    assert compute_patch_area(half_transparent, (0.3, 0.5)) == pytest.approx(0.4 * 0.2 / 2)


def test_area_ratio_interval_matches_student_t():
    # The log areas have a standard deviation of 0.1. With 4 degrees of freedom, t is 4.604 at 99%.
    areas = 0.1 * np.exp([-0.1, 0, 0.1])[:, None, None] * np.ones((3, 2, 4))
    ratio, interval, best_ratio = estimate_area_ratio(areas / 2, areas, 0.5, (1, 1))
    assert best_ratio == pytest.approx(0.5)
    radius = 4.604 * 0.1 * np.sqrt(2 / 3)
    assert ratio == 0.5
    assert interval == pytest.approx(0.5 * np.exp([-radius, radius]), rel=1e-3)


def test_area_interval_widens_with_variance_between_photos():
    view_effects = np.linspace(-0.5, 0.5, 24)
    widths = []
    for photo_deviation in 0.05, 0.4:
        photo_effects = photo_deviation * np.linspace(-1.5, 1.5, 5)[:, None]
        areas = np.stack([0.05 * np.exp(photo_effects + view_effects)] * 3)
        low, high = estimate_area_interval(areas, 0.5, 0.05, 1)
        assert low < 0.05 < high
        widths.append(high - low)
    assert widths[1] > 3 * widths[0]
