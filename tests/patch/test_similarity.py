from dataclasses import replace

import pytest
import torch
from PIL import Image
from skimage import data

from physpatch.eot.printer import PrinterModel
from physpatch.imaging.artwork import Artwork
from physpatch.imaging.conversion import to_image
from physpatch.patch.similarity import estimate_ssim, measure_similarity


@pytest.mark.parametrize("has_transparency", [False, True])
def test_estimate_ssim_approximates_scikit_image(has_transparency):
    artwork = Artwork.from_image(Image.fromarray(data.astronaut())).resize_to_width(128)
    if has_transparency:
        artwork = replace(artwork, alpha=(torch.arange(128) < 70).float().expand(1, 1, 128, 128))
    noise = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    patch_rgba = artwork.add_delta(0.1 * noise).to_rgba()
    artwork_rgba = artwork.to_rgba()
    expected = measure_similarity(to_image(patch_rgba), to_image(artwork_rgba))
    assert 0.6 < expected.ssim < 0.9
    mean, percentile = estimate_ssim(patch_rgba, artwork_rgba, PrinterModel(None))
    assert float(mean) == pytest.approx(expected.ssim, abs=0.015)
    assert float(percentile) == pytest.approx(expected.ssim_p5, abs=0.03)


@pytest.mark.parametrize(("is_transparent", "expected_p5"), [(False, 0), (True, 1)])
def test_percentile_detects_local_damage_only_inside_outline(is_transparent, expected_p5):
    """Noise in a flat image has an SSIM of nearly 0. It covers a seventh of the image."""
    artwork = torch.full((1, 4, 64, 64), 0.5)
    artwork[:, 3] = 1
    artwork[:, 3, :32] = 0 if is_transparent else 1
    patch = artwork.clone()
    patch[:, :3, :24, :24] = torch.rand(3, 24, 24, generator=torch.Generator().manual_seed(0))
    similarity = measure_similarity(to_image(patch), to_image(artwork))
    assert similarity.ssim > 0.8
    assert similarity.ssim_p5 == pytest.approx(expected_p5, abs=0.03)
