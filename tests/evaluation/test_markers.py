from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

import physpatch
from physpatch import UserError
from physpatch.config import TransformRanges
from physpatch.eot.pipeline import EOTPipeline
from physpatch.eot.renderer import project_corners
from physpatch.eot.surfaces import create_surface
from physpatch.evaluation.markers import ObjectPhotos, find_marker
from physpatch.imaging.conversion import to_tensor
from physpatch.imaging.fiducials import draw_fiducial
from physpatch.models.preprocessing import Preprocessing
from physpatch.printing.marker import Marker
from tests.support.photo_simulator import make_square_corners, render_pdf_page, simulate_photo
from tests.support.toy import TOY_OPTIONS

A4_SIZE_MM = 210, 297
STICKER_WIDTH_MM = 50
CLEAN_PHOTO = Image.new("RGB", (800, 600), (130, 126, 122))


def draw_ellipse_mask(**style):
    mask = Image.new("L", (60, 60))
    ImageDraw.Draw(mask).ellipse((0, 0, 59, 59), **style)
    return mask


SQUARE = Image.new("L", (60, 60), 255)
RECTANGLE = Image.new("L", (60, 40), 255)
DISC = draw_ellipse_mask(fill=255)
RING = draw_ellipse_mask(outline=255, width=8)


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    """Two photos with markers for patches of scale 0.4 and 0.5, and one without a marker."""
    directory = tmp_path_factory.mktemp("marker_photos")
    marker_image = Marker(STICKER_WIDTH_MM).render_image()
    marker_corners = {
        "a.png": make_square_corners((300, 330), 96, 20),
        "b.png": make_square_corners((420, 280), 120),
    }
    for filename, corners in marker_corners.items():
        simulate_photo(marker_image, corners, CLEAN_PHOTO).save(directory / filename)
    CLEAN_PHOTO.save(directory / "c.jpg")
    return directory


@pytest.fixture(scope="module")
def object_photos(photo_directory):
    return ObjectPhotos.from_sources(sorted(photo_directory.iterdir()), 600)


@pytest.mark.parametrize(("artwork_size", "expected_mm"), [((30, 40), 48), ((90, 30), 15.6)])
def test_printed_marker_encodes_its_physical_size(tmp_path, artwork_size, expected_mm):
    artwork = Image.new("RGB", artwork_size)
    pdf = physpatch.print_marker(out=tmp_path / "marker.pdf", size="12cm", art=artwork)
    marker, corners = find_marker(render_pdf_page(pdf, 4))
    assert (marker.sticker_width_mm, marker.width_mm) == (120, expected_mm)
    assert np.ptp(corners, axis=0) * A4_SIZE_MM == pytest.approx((expected_mm,) * 2, abs=0.5)


def test_photo_without_marker_is_excluded(object_photos):
    assert [background.name for background in object_photos.backgrounds] == ["a.png", "b.png"]
    assert (object_photos.width_mm, object_photos.unmarked_names) == (STICKER_WIDTH_MM, ["c.jpg"])


def test_marker_defines_pose_for_any_patch_width(object_photos):
    placement = object_photos.place_patch(SQUARE, STICKER_WIDTH_MM)[0].placement
    assert (*placement.centre, placement.scale) == pytest.approx((0.375, 0.55, 0.4), abs=0.005)
    assert placement.rotation_deg == pytest.approx(20, abs=0.5)
    half_width_placement = object_photos.place_patch(SQUARE, STICKER_WIDTH_MM / 2)[1].placement
    assert half_width_placement.scale == pytest.approx(0.25, abs=0.005)


@pytest.mark.parametrize("wrap_mm", [None, 50])
@pytest.mark.parametrize("silhouette", [SQUARE, RECTANGLE, DISC], ids=["square", "wide", "disc"])
def test_patch_covers_marker_in_every_jittered_view(object_photos, silhouette, wrap_mm):
    backgrounds = object_photos.place_patch(silhouette, STICKER_WIDTH_MM, wrap_mm)
    clean_backgrounds = [replace(background, photo=CLEAN_PHOTO) for background in backgrounds]
    surface = create_surface(STICKER_WIDTH_MM, wrap_mm)
    eot = EOTPipeline(backgrounds, TransformRanges(), surface=surface)
    clean_eot = EOTPipeline(clean_backgrounds, TransformRanges(), surface=surface)
    preprocessing = Preprocessing((150, 150), (150, 150))
    params = eot.sampler.sample(100, torch.Generator().manual_seed(0))
    patch = to_tensor(silhouette).expand(1, 4, -1, -1)

    views = eot.render(patch, params, preprocessing)

    expected_views = clean_eot.render(patch, params, preprocessing)
    assert torch.allclose(views, expected_views, atol=0.02)
    corners = project_corners(
        params[params.photo_index == 0], 1, eot.backgrounds.get_geometry(preprocessing)
    )
    assert corners.std(0).min() > 1


@pytest.mark.parametrize(("silhouette", "width_mm"), [(RING, 50), (RECTANGLE, 25)])
def test_patch_that_cannot_cover_marker_is_rejected(object_photos, silhouette, width_mm):
    with pytest.raises(UserError, match="cannot cover the 20 mm marker"):
        object_photos.place_patch(silhouette, width_mm)


def test_print_marker_rejects_artwork_with_transparent_center(tmp_path):
    with pytest.raises(UserError, match="cover any marker"):
        physpatch.print_marker(art=Image.merge("LA", (RING, RING)), out=tmp_path / "marker.pdf")


def test_full_width_marker_requires_artwork_that_covers_it(tmp_path):
    fiducial_id = 250 + 59  # This ArUco code is a marker as wide as its 60 mm sticker.
    marker_image = ImageOps.expand(draw_fiducial(fiducial_id, 20), 20, 255)
    path = tmp_path / "a.png"
    simulate_photo(marker_image, make_square_corners((400, 300), 240), CLEAN_PHOTO).save(path)
    photos = ObjectPhotos.from_sources([path], 300)
    (background,) = photos.place_patch(SQUARE, photos.width_mm)
    assert (photos.width_mm, background.placement.footprint.slack) == (60, 0)
    with pytest.raises(UserError, match="cannot cover"):
        photos.place_patch(RECTANGLE, photos.width_mm)


@pytest.mark.usefixtures("minimal_schedule")
def test_optimize_takes_size_and_scale_from_marker(photo_directory, toy_inputs, tmp_path):
    options = TOY_OPTIONS | {"art": toy_inputs.art, "method": "advpatch"}
    with pytest.raises(UserError, match="Omit scale"):
        physpatch.optimize(photo_directory, out=tmp_path, scale=(0.1, 0.2), **options)
    run = physpatch.optimize(photo_directory, out=tmp_path, **options)
    assert run.settings.size_mm == STICKER_WIDTH_MM
    assert run.settings.transforms.scale == pytest.approx((0.35, 0.56), abs=0.01)
    assert run.controls.bare.n == 0
    assert any("marker was found in 2 of 3" in note for note in run.notes)
    assert any("Left out c.jpg" in note for note in run.notes)
