import pytest
import torch
from PIL import Image

from physpatch.config import TransformRanges
from physpatch.eot.backgrounds import Background
from physpatch.eot.pipeline import EOTPipeline
from tests.support.eot import make_eot, sample_views


def test_default_center_shift_is_at_most_a_tenth_of_short_side():
    params = sample_views(make_eot(Image.new("RGB", (400, 200)), region=None), 2000)
    max_shifts = (params.center - 0.5).abs().amax(0)
    assert max_shifts.tolist() == pytest.approx([0.05, 0.1], abs=1e-3)


def test_per_photo_views_are_independent_of_input_order():
    backgrounds = [Background(color, Image.new("RGB", (8, 8), color)) for color in ("red", "blue")]

    def sample_scales(ordered_backgrounds):
        sampler = EOTPipeline(ordered_backgrounds, TransformRanges()).sampler
        params = sampler.sample_per_photo(total_count=5, min_count=2, seed=0)
        assert sampler.group_by_photo(params.photo_index).tolist() == [[0, 0, 0], [1, 1, 1]]
        return sampler.group_by_photo(params.scale)

    assert torch.equal(sample_scales(backgrounds), sample_scales(backgrounds[::-1]).flip(0))
