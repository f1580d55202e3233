import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from physpatch.config import TransformRanges
from physpatch.eot.backgrounds import Background
from physpatch.eot.pipeline import EOTPipeline
from physpatch.eot.surfaces import Cylinder
from physpatch.imaging.conversion import to_tensor
from physpatch.models.preprocessing import Preprocessing
from tests.support.eot import IDENTITY_RANGES, make_eot, sample_views
from tests.support.images import make_noisy_image

PREPROCESSING = Preprocessing((100, 100), (100, 100))
WHITE_PATCH = torch.ones(1, 4, 40, 40)
TRANSPARENT_PATCH = torch.zeros(1, 4, 40, 40)


def render_view(patch, photo=None, preprocessing=PREPROCESSING, **ranges):
    eot = make_eot(photo, **ranges)
    return eot.render(patch, sample_views(eot), preprocessing)[0]


def compute_centroid(image):
    weights = image[0] / image[0].sum()
    pixel_centers = torch.arange(100) + 0.5
    return float(weights.sum(0) @ pixel_centers), float(weights.sum(1) @ pixel_centers)


def test_identity_view_composites_patch_without_resampling_error():
    patch = torch.cat([torch.rand(1, 3, 20, 40), torch.ones(1, 1, 20, 40)], 1)
    expected = torch.zeros(3, 100, 100)
    expected[:, 40:60, 30:70] = patch[0, :3]
    assert torch.allclose(render_view(patch), expected, atol=1e-3)


@given(st.floats(0.4, 0.6), st.floats(0.4, 0.6), st.floats(0.05, 0.35), st.floats(-180, 180))
def test_patch_centroid_and_area_account_for_center_crop(x, y, scale, rotation_deg):
    """A 300 x 200 photo is resized to 150 x 100, and the crop removes 25 pixels on the left."""
    image = render_view(
        WHITE_PATCH,
        Image.new("RGB", (300, 200)),
        region=(x, y, x, y),
        scale=(scale, scale),
        rotation_deg=(rotation_deg, rotation_deg),
    )
    assert compute_centroid(image) == pytest.approx((150 * x - 25, 100 * y), abs=0.1)
    assert float(image[0].sum()) == pytest.approx((100 * scale) ** 2, rel=0.04)


def test_stretch_resize_scales_patch_anisotropically():
    preprocessing = replace(PREPROCESSING, mode="stretch")
    image = render_view(WHITE_PATCH, Image.new("RGB", (400, 200)), preprocessing)
    width_px, height_px = image[0, 50].sum(), image[0, :, 50].sum()
    assert (width_px, height_px) == pytest.approx((20, 40), abs=0.1)


def test_positive_rotation_is_clockwise():
    top_half = WHITE_PATCH.clone()
    top_half[..., 20:, :] = 0
    image = render_view(top_half, rotation_deg=(90, 90))
    assert compute_centroid(image) == pytest.approx((60, 50), abs=0.1)


def test_tilt_foreshortens_area_by_its_cosine():
    image = render_view(WHITE_PATCH, scale=(0.1, 0.1), tilt_deg=(60, 60))
    assert float(image[0].sum()) == pytest.approx(10 * 10 / 2, rel=0.05)


def test_vanishing_line_in_frame_gives_finite_image_and_gradient():
    eot = make_eot(tilt_deg=(45, 45))
    params = replace(sample_views(eot), tilt_axis_deg=torch.zeros(1))
    patch = WHITE_PATCH.clone().requires_grad_()
    # Each tilt puts the vanishing line on one row of pixel centres.
    for tilt_deg in torch.rad2deg(torch.atan(100 / (torch.arange(30, 50) + 0.5))):
        image = eot.render(patch, replace(params, tilt_deg=tilt_deg[None]), PREPROCESSING)
        assert image.isfinite().all()
        assert torch.autograd.grad(image.sum(), patch)[0].isfinite().all()


def test_minification_antialiases_stripes_to_uniform_gray():
    stripes = torch.ones(1, 4, 200, 200)
    stripes[:, :3, :, ::2] = 0
    interior = render_view(stripes, scale=(0.27, 0.27))[:, 42:58, 42:58]
    assert torch.allclose(interior, torch.tensor(0.5), atol=0.02)


@pytest.mark.parametrize("patch", [TRANSPARENT_PATCH, None], ids=["transparent", "none"])
def test_clean_view_equals_preprocessed_photo(patch):
    photo = Image.effect_noise((300, 200), 60).convert("RGB")
    expected = to_tensor(PREPROCESSING.transform_image(photo))[0]
    assert torch.allclose(render_view(patch, photo), expected, atol=1.1 / 255)


def test_patch_center_is_fixed_point_of_zoom():
    photo = Image.new("RGB", (200, 200))
    photo.paste("white", (50, 110, 70, 130))
    image = render_view(TRANSPARENT_PATCH, photo, region=(0.3, 0.6, 0.3, 0.6), zoom=(2, 2))
    assert compute_centroid(image) == pytest.approx((30, 60), abs=0.1)
    assert float(image[0].sum()) == pytest.approx(20 * 20, rel=0.02)


def test_exposure_and_cast_set_mean_and_noise_sets_standard_deviation():
    photo = Image.new("RGB", (200, 200), (102, 102, 102))
    image = render_view(
        TRANSPARENT_PATCH, photo, exposure=(1.5, 1.5), cast=(0.5, 0.5), noise=(0.05, 0.05)
    )
    assert (image.mean(), image.std()) == pytest.approx((0.3, 0.05), abs=0.002)


def test_render_gradient_matches_finite_differences():
    background = Background("", Image.new("RGB", (24, 24), "gray"))
    eot = EOTPipeline([background], TransformRanges(scale=(0.3, 0.5)))
    params = sample_views(eot, 2)
    patch = (0.3 + 0.3 * torch.rand(1, 4, 5, 6, dtype=torch.float64)).requires_grad_()
    preprocessing = Preprocessing((8, 8), (8, 8))
    assert torch.autograd.gradcheck(lambda rgba: eot.render(rgba, params, preprocessing), patch)


def test_cylinder_projects_patch_to_its_chord_and_shades_by_cosine():
    eot = make_eot(surface=Cylinder(0.5))
    unshaded = replace(sample_views(eot), bend_deg=torch.zeros(1, 2), shading=torch.zeros(1))
    row = eot.render(WHITE_PATCH, unshaded, PREPROCESSING)[0, 0, 50]
    assert float(row.sum()) == pytest.approx(40 * math.sin(1), abs=0.5)

    shaded = replace(unshaded, shading=torch.tensor([0.5]))
    row = eot.render(WHITE_PATCH, shaded, PREPROCESSING)[0, 0, 50]
    assert float(row[62]) == pytest.approx(0.5 + 0.5 * math.cos(math.asin(12.5 / 20)), abs=0.01)


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("mode", ["crop", "stretch", "pad"])
def test_batch_of_differently_sized_photos_matches_pillow(mode, resample):
    preprocessing = Preprocessing((40, 30), (46, 34), mode, resample, pad_color=(200, 100, 0))
    photos = [make_noisy_image((120, 130, 140), size) for size in ((90, 61), (50, 97), (20, 20))]
    backgrounds = [Background("", photo) for photo in photos]
    eot = EOTPipeline(backgrounds, TransformRanges(**IDENTITY_RANGES))
    params = eot.sampler.sample(3, torch.Generator(), photo_index=torch.arange(3))
    expected = preprocessing.preprocess_photos(photos)
    assert torch.allclose(eot.render(None, params, preprocessing), expected, atol=1.1 / 255)


def test_mirrored_view_is_flip_of_plain_view():
    eot = make_eot(make_noisy_image((120, 130, 140), (200, 200)), region=(0.3, 0.6, 0.3, 0.6))
    params = sample_views(eot)
    patch = torch.rand(1, 4, 40, 40)
    mirrored = eot.render(patch, replace(params, is_mirrored=torch.tensor([True])), PREPROCESSING)
    assert torch.allclose(mirrored.flip(3), eot.render(patch, params, PREPROCESSING), atol=1e-3)


def test_view_does_not_depend_on_its_batch():
    background = Background("", make_noisy_image((120, 130, 140), (200, 150)))
    eot = EOTPipeline([background], TransformRanges(noise=(0.05, 0.1)))
    params = sample_views(eot, 5)
    patch = torch.rand(1, 4, 50, 50)
    single_views = torch.cat([eot.render(patch, view, PREPROCESSING) for view in params.split(1)])
    assert torch.allclose(eot.render(patch, params, PREPROCESSING), single_views, atol=1e-5)


def test_view_beyond_scale_range_is_not_cropped_by_static_window():
    eot = make_eot(scale=(0.1, 0.1))
    params = replace(sample_views(eot), scale=torch.tensor([0.8]))
    image = eot.render(WHITE_PATCH, params, PREPROCESSING)
    assert float(image[0, 0].sum()) == pytest.approx(80 * 80, rel=0.01)


def test_render_inputs_has_one_batch_for_each_distinct_preprocessing():
    eot = make_eot()
    low_resolution = Preprocessing((50, 50), (50, 50))
    inputs = eot.render_inputs(
        WHITE_PATCH, sample_views(eot, 2), [PREPROCESSING, low_resolution, PREPROCESSING]
    )
    shapes = {preprocessing: tuple(images.shape) for preprocessing, images in inputs.items()}
    assert shapes == {PREPROCESSING: (2, 3, 100, 100), low_resolution: (2, 3, 50, 50)}
