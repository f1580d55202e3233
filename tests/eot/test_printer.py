import pytest
import torch

from physpatch.config import PAPER_RANGES, TransformRanges
from physpatch.eot.printer import PrinterModel, prepare_print
from physpatch.schemas.profiles import LUT_INPUT_COLORS, PrinterProfile
from tests.support.eot import make_eot, sample_views


def print_colors(colors, **ranges):
    """Return the `(N, 3)` prints of `N` RGB colours, with no profile."""
    image = torch.tensor(colors, dtype=torch.float32).T.reshape(1, 3, 1, -1)
    params = sample_views(make_eot(**ranges))
    return PrinterModel(None).simulate_print(image, prepare_print(params))[0, :, 0].T


def test_print_limits_dynamic_range_and_saturation():
    black, white, green = print_colors(
        [(0, 0, 0), (1, 1, 1), (0, 1, 0)],
        ink_black=(0.1, 0.1),
        ink_white=(0.9, 0.9),
        ink_dullness=(2, 2),
    )
    assert black.tolist() == pytest.approx([0.1, 0.1, 0.1], abs=1e-3)
    assert white.tolist() == pytest.approx([0.9, 0.9, 0.9], abs=1e-3)
    assert 0.3 < green[1] - green[0] < 0.7


def test_print_compresses_contrast_below_ink_black():
    grays = [(level, level, level) for level in (0, 0.1, 0.5, 0.6)]
    shadow_contrast, _, midtone_contrast = print_colors(grays, ink_black=(0.15, 0.15))[:, 0].diff()
    assert shadow_contrast < 0.01
    assert midtone_contrast > 0.08


def test_yellow_blue_gain_leaves_red_green_chroma_unchanged():
    yellow, red = print_colors([(0.55, 0.55, 0.4), (0.55, 0.45, 0.5)], ink_yellow_blue=(0.5, 0.5))
    assert yellow.tolist() == pytest.approx([0.525, 0.525, 0.45], abs=1e-3)
    assert red.tolist() == pytest.approx([0.55, 0.45, 0.5], abs=1e-3)


def test_gradient_through_profile_equals_lut_slope():
    slopes = (0.5, 0.7, 0.9)
    profile = PrinterProfile.from_table(LUT_INPUT_COLORS * slopes, source="icc", paper=(1, 1, 1))
    colors = torch.full((1, 3, 1, 1), 0.43, requires_grad=True)
    printed = PrinterModel(profile).simulate_median_print(colors, TransformRanges(**PAPER_RANGES))
    printed.sum().backward()
    assert colors.grad.flatten().tolist() == pytest.approx(slopes, abs=0.01)
