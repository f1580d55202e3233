"""Localisation, measurement, diagnosis and adaptation, on photos with a known ground truth."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

from physpatch.config import PAPER_RANGES, TransformRanges
from physpatch.eot.printer import INK_PARAMETERS, apply_lut
from physpatch.eot.surfaces import Cylinder
from physpatch.evaluation.adaptation import adapt_to_observations
from physpatch.evaluation.diagnosis import HINTS, FailureCause, diagnose_failure
from physpatch.evaluation.measurement import PatchMeasurer
from physpatch.imaging.artwork import Artwork
from physpatch.models.preprocessing import Preprocessing
from tests.support.photo_simulator import (
    load_cat_image,
    make_backdrop,
    make_square_corners,
    simulate_photo,
    simulate_printer,
)

PATCH = load_cat_image()
PREPROCESSING = Preprocessing((224, 224), (256, 256))
# These are the default ranges, but with an ideal printer.
TRAINING_RANGES = TransformRanges(**{name: PAPER_RANGES[name] for name in INK_PARAMETERS})
CENTER = 500, 500


def create_measurer(surface=None):
    return PatchMeasurer(Artwork.from_image(PATCH), TRAINING_RANGES, None, PREPROCESSING, surface)


@pytest.fixture(scope="module")
def measure_photo():
    measurer = create_measurer()
    return lambda photo: measurer.measure_photo(photo, photo.size)


@pytest.mark.parametrize(
    ("corners", "camera_options", "expected_cause"),
    [
        (make_square_corners((540, 470), 250, 8), {}, "weak there in simulation too"),
        (make_square_corners(CENTER, 100, -5), {}, "too small"),
        (make_square_corners(CENTER, 600), {}, "too large"),
        (make_square_corners(CENTER, 260, 4, foreshortening=0.45), {}, "too oblique"),
        (make_square_corners(CENTER, 250), {"stops": -3}, "too dark"),
        (make_square_corners(CENTER, 250), {"stops": 1.8}, "too bright"),
        (make_square_corners(CENTER, 250, 6), {"blur_px": 5}, "blurred"),
        (make_square_corners((870, 500), 240), {}, "cut off by the classifier's crop"),
        (make_square_corners(CENTER, 250, 170), {}, "turned too far"),
        (make_square_corners((300, 500), 250), {}, "out of place"),
    ],
)
def test_patch_is_located_and_out_of_range_parameter_is_diagnosed(
    measure_photo, corners, camera_options, expected_cause
):
    measurement = measure_photo(simulate_photo(PATCH, corners, **camera_options)).measurement
    assert np.abs(measurement.corners - corners).max() < 0.02 * np.ptp(corners[:, 1])
    assert diagnose_failure(measurement, TRAINING_RANGES, simulated_margin=-1) == expected_cause


@pytest.mark.parametrize(
    ("printer", "expected_cause"),
    [
        (lambda rgb: rgb, "the print differs in its fine detail"),
        (lambda rgb: (rgb + rgb.mean(2, keepdims=True)) / 2, "the print is duller"),
        (lambda rgb: rgb + 0.4 * (0.6 - rgb.mean(2, keepdims=True)), "the print has less contrast"),
        (lambda rgb: rgb * (1, 1.1, 0.9), "the print is tinted"),
    ],
)
def test_diagnose_blames_print_when_simulation_succeeds(measure_photo, printer, expected_cause):
    photo = simulate_photo(PATCH, make_square_corners(CENTER, 250), printer=printer)
    measurement = measure_photo(photo).measurement
    assert diagnose_failure(measurement, TRAINING_RANGES, simulated_margin=1) == expected_cause


def test_every_failure_cause_has_hint():
    assert set(HINTS) == set(FailureCause)


def test_bend_is_estimated_on_cylinder():
    """The patch spans 90 degrees of a cylinder, and the camera is 10 degrees above it."""
    patch_pixels = np.asarray(PATCH)
    pixels = np.array(make_backdrop())
    radius_px = 600 / np.pi
    for angle in np.linspace(-np.pi / 4, np.pi / 4, 1200):
        x = round(500 + radius_px * np.sin(angle))
        y_offset = round(radius_px * (1 - np.cos(angle)) * np.sin(np.pi / 18))
        patch_x = min(int(150 + radius_px * angle), 299)
        pixels[350 - y_offset : 650 - y_offset, x] = patch_pixels[:, patch_x]
    photo = Image.fromarray(pixels)

    measurement = create_measurer(Cylinder(2 / np.pi)).measure_photo(photo, photo.size).measurement

    assert np.abs(measurement.corners - make_square_corners(CENTER, 300)).max() < 8
    assert measurement.bend_deg == pytest.approx((0, 10), abs=4)


def test_measurement_matches_ground_truth(measure_photo):
    corners = make_square_corners((450, 520), 280, 10, foreshortening=0.5**0.5)
    measurement = measure_photo(simulate_photo(PATCH, corners, stops=-1, blur_px=3)).measurement
    assert (*measurement.centre, measurement.scale) == pytest.approx((0.45, 0.52, 0.28), abs=0.003)
    assert (measurement.rotation_deg, measurement.tilt_deg) == pytest.approx((10, 45), abs=1)
    assert measurement.exposure == pytest.approx(0.5 ** (1 / 2.2), abs=0.03)
    assert measurement.blur_px == pytest.approx(3 * 256 / 1000, rel=0.2)


@pytest.mark.parametrize("sample_name", ["astronaut", "coffee", "brick", "grass"])
def test_unpatched_photo_gives_no_false_positive(measure_photo, sample_name):
    assert measure_photo(Image.fromarray(getattr(data, sample_name)()).convert("RGB")) is None


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (900, 700)])
def test_uniform_photo_gives_no_false_positive(measure_photo, size):
    assert measure_photo(Image.new("RGB", size, "gray")) is None


def test_adaptation_recovers_printer_illumination_and_pose_ranges(measure_photo):
    observations = []
    for width_px, stops in (150, -2), (170, 0), (160, -1):
        corners = make_square_corners(CENTER, width_px, 30)
        photo = simulate_photo(PATCH, corners, printer=simulate_printer, stops=stops)
        observations.append(measure_photo(photo))

    placements, ranges, profile = adapt_to_observations(observations, TRAINING_RANGES, None)

    patch_rgb = np.asarray(PATCH)[::20, ::20] / 255
    predicted_rgb = apply_lut(patch_rgb, profile) * placements[1].light
    assert np.abs(predicted_rgb - simulate_printer(patch_rgb)).mean() < 0.015
    assert placements[0].light[0] / placements[1].light[0] == pytest.approx(0.5, abs=0.05)
    assert ranges.scale == pytest.approx((0.13, 0.3), abs=0.01)
    assert ranges.rotation_deg == pytest.approx((-15, 38), abs=1)
