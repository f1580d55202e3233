import pytest
import torch
from skimage.metrics import structural_similarity

from physpatch.losses.perceptual import PerceptualDistance, compute_ssim_map
from physpatch.losses.style import AdvCamDistance, compute_gram_matrix

REFERENCE = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
NOISE = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    "distance",
    [PerceptualDistance(REFERENCE), AdvCamDistance(REFERENCE, lambda images: [images])],
    ids=["perceptual", "advcam"],
)
def test_distance_is_zero_at_reference_and_increases_with_noise(distance):
    zero, small, large = (float(distance(REFERENCE + std * NOISE)) for std in (0, 0.05, 0.2))
    assert zero == pytest.approx(0, abs=1e-5)
    assert zero < small < large


def test_ssim_map_matches_scikit_image():
    image = (REFERENCE + 0.2 * NOISE).clamp(0, 1)
    expected = structural_similarity(
        image[0].numpy(),
        REFERENCE[0].numpy(),
        channel_axis=0,
        data_range=1,
        use_sample_covariance=False,
    )
    interior = compute_ssim_map(image, REFERENCE)[..., 3:-3, 3:-3]
    assert float(interior.mean()) == pytest.approx(expected, abs=1e-4)


def test_masked_gram_matrix_equals_gram_matrix_of_crop():
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., :4] = 1
    expected = compute_gram_matrix(REFERENCE[..., :4])
    torch.testing.assert_close(compute_gram_matrix(REFERENCE, mask), expected)


def test_perceptual_distance_prefers_spread_error_at_lower_mean_ssim():
    noise = NOISE.mean(1, keepdim=True)
    reference = torch.full_like(REFERENCE, 0.5)
    concentrated, spread = reference.clone(), reference + 0.035 * noise
    concentrated[..., :4, :4] += 0.2 * noise[..., :4, :4]
    concentrated_ssim, spread_ssim = (
        compute_ssim_map(image, reference).mean() for image in (concentrated, spread)
    )
    distance = PerceptualDistance(reference)
    assert spread_ssim < concentrated_ssim
    assert distance(spread) < 0.6 * distance(concentrated)


def test_worst_region_error_keeps_growing_past_zero_ssim():
    # Where the mean is unchanged, an inverted texture has an SSIM near -1, and a flat one near 0.
    texture = 0.5 + 0.02 * NOISE[:, :1].sign().expand(-1, 3, -1, -1)
    distance = PerceptualDistance(2 * texture - 0.5)
    flat_distance, inverted_distance = distance(0 * texture + 0.5), distance(1.5 - 2 * texture)
    assert inverted_distance > 3 * flat_distance
