import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from skimage.color import deltaE_ciede2000, rgb2lab

import physpatch
from physpatch import UserError
from physpatch.eot.printer import apply_lut
from physpatch.imaging.fiducials import draw_fiducial
from physpatch.schemas.profiles import LUT_INPUT_COLORS, PrinterProfile
from tests.support.photo_simulator import (
    TILTED_CORNERS,
    make_backdrop,
    render_pdf_page,
    simulate_photo,
    simulate_printer,
)

TEST_COLORS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def calibrate_from_images(directory, *photos):
    for index, photo in enumerate(photos):
        photo.save(directory / f"{index:02}.jpg", quality=92)
    return physpatch.calibrate(directory, out=directory / "profile.json")


def compute_ground_truth_error(profile):
    """Return the mean CIEDE2000 difference between `profile` and the simulated printer."""
    predicted = apply_lut(TEST_COLORS / 255, profile)
    expected = simulate_printer(TEST_COLORS / 255)
    return deltaE_ciede2000(rgb2lab(predicted), rgb2lab(expected)).mean()


def add_glare(photo, strength=0.7):
    distance_px = np.hypot(*(np.indices(photo.size) - 480))
    highlight = 255 * strength * np.exp(-((distance_px / 130) ** 2))[..., None]
    return Image.fromarray((np.asarray(photo) + highlight).clip(0, 255).astype(np.uint8))


def add_occluder(photo, box, color):
    photo = photo.copy()
    ImageDraw.Draw(photo).rectangle(box, color)
    return photo


def make_unrelated_fiducial_board():
    board = Image.new("RGB", (900, 400), "white")
    for fiducial_id in range(5):
        board.paste(draw_fiducial(fiducial_id, 15), (30 + 170 * fiducial_id, 100))
    return board


# Each entry has a function that corrupts a usable photo, and a phrase of the expected `problem`.
CORRUPTIONS = {
    "glare": (add_glare, "glare"),
    "weak glare": (lambda photo: add_glare(photo, 0.3), "glare"),
    "saturating glare": (lambda photo: add_glare(photo, 2), "glare"),
    "defocus": (lambda photo: photo.filter(ImageFilter.GaussianBlur(4)), "blurred"),
    "strong defocus": (lambda photo: photo.filter(ImageFilter.GaussianBlur(9)), "blurred"),
    "motion blur": (lambda photo: photo.filter(ImageFilter.BoxBlur((12, 0))), "blurred"),
    "left occluder": (lambda photo: add_occluder(photo, (0, 0, 480, 1000), "white"), "hidden"),
    "low occluder": (lambda photo: add_occluder(photo, (0, 600, 1000, 1000), "white"), "hidden"),
    "central occluder": (lambda photo: add_occluder(photo, (330, 300, 620, 700), "tan"), "hidden"),
    "cropped": (lambda photo: photo.crop((0, 0, 1000, 640)), "out of the frame"),
    "no chart": (lambda _: make_backdrop(), "no chart"),
    "other fiducials": (lambda _: make_unrelated_fiducial_board(), "not physpatch's chart"),
}


@pytest.fixture(scope="module")
def chart(tmp_path_factory):
    pdf_path = physpatch.print_chart(out=tmp_path_factory.mktemp("chart") / "chart.pdf")
    return render_pdf_page(pdf_path)


@pytest.fixture(scope="module")
def chart_photo(chart):
    return simulate_photo(chart, TILTED_CORNERS, printer=simulate_printer, stops=-0.5, shading=0.2)


@pytest.fixture(scope="module")
def profile_with_rejected_photos(chart_photo, tmp_path_factory):
    """The profile from `chart_photo`, followed by one photo for each of `CORRUPTIONS`."""
    corrupted_photos = [corrupt_photo(chart_photo) for corrupt_photo, _ in CORRUPTIONS.values()]
    return calibrate_from_images(tmp_path_factory.mktemp("photos"), chart_photo, *corrupted_photos)


def test_calibrate_recovers_printer_response_in_any_orientation(tmp_path, chart, chart_photo):
    inverted_photo = simulate_photo(
        chart, np.roll(TILTED_CORNERS, 2, 0), printer=simulate_printer, stops=-1, shading=-0.3
    )
    profile = calibrate_from_images(tmp_path, chart_photo, inverted_photo, chart_photo.rotate(90))
    assert compute_ground_truth_error(profile) < 0.7
    assert profile.fit.mean_error < 0.7
    assert profile.fit.mean_error_unprofiled > 7
    assert "held out from the fit" in (tmp_path / "profile.html").read_text()


def test_calibrate_extrapolates_clipped_white_point(tmp_path, chart):
    photo = simulate_photo(chart, TILTED_CORNERS, printer=simulate_printer, stops=0.5, shading=0.1)
    assert photo.getpixel((170, 880)) == (255, 255, 255)
    assert compute_ground_truth_error(calibrate_from_images(tmp_path, photo)) < 1.5


def test_calibrate_estimates_blur_sigma(tmp_path, chart):
    """The page's width of 210 mm spans about 620 px of the 1000 px photo."""
    photo = simulate_photo(chart, TILTED_CORNERS, stops=-0.5, blur_px=2)
    profile = calibrate_from_images(tmp_path, photo)
    assert profile.blur == pytest.approx(2 / 1000, rel=0.25)
    assert profile.blur_mm == pytest.approx(2 * 210 / 620, rel=0.25)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_calibrate_reports_problem_of_rejected_photo(profile_with_rejected_photos, corruption):
    index = 1 + list(CORRUPTIONS).index(corruption)
    _, expected_phrase = CORRUPTIONS[corruption]
    record = profile_with_rejected_photos.fit.photos[index]
    assert record.file == f"{index:02}.jpg"
    assert expected_phrase in record.problem


def test_calibrate_excludes_rejected_photos_from_fit(profile_with_rejected_photos):
    assert profile_with_rejected_photos.fit.photos[0].problem is None
    assert compute_ground_truth_error(profile_with_rejected_photos) < 0.7


def test_calibrate_without_usable_photo_raises_and_writes_no_file(tmp_path, chart_photo):
    with pytest.raises(UserError, match=r"00\.jpg \(glare"):
        calibrate_from_images(tmp_path, add_glare(chart_photo))
    assert [path.name for path in tmp_path.iterdir()] == ["00.jpg"]


def test_preview_applies_lut_preserves_alpha_and_blurs_only_with_size(tmp_path):
    table = simulate_printer(LUT_INPUT_COLORS)
    profile = PrinterProfile.from_table(table, source="chart", blur_mm=2)
    image = Image.fromarray(TEST_COLORS)
    image.putalpha(200)
    image.save(tmp_path / "input.png")

    def render_preview(filename, **options):
        path = physpatch.preview(
            tmp_path / "input.png", profile=profile, out=tmp_path / filename, **options
        )
        return np.asarray(Image.open(path))

    sharp_pixels = render_preview("sharp.png")
    blurred_pixels = render_preview("blurred.png", size="3cm")
    assert np.allclose(sharp_pixels[..., :3], 255 * simulate_printer(TEST_COLORS / 255), atol=1.5)
    assert (sharp_pixels[..., 3] == 200).all()
    assert blurred_pixels[..., 0].std() < sharp_pixels[..., 0].std() / 4


@pytest.mark.usefixtures("short_schedule")
def test_optimize_compensates_for_profile_and_copies_it_to_run(optimize_toy, tmp_path):
    """This printer swaps green and blue, so a patch must be blue to be classified as green."""
    profile_path = tmp_path / "swapped.json"
    profile = PrinterProfile.from_table(LUT_INPUT_COLORS[:, [0, 2, 1]], source="icc")
    profile_path.write_text(profile.to_json())
    run = optimize_toy(tmp_path / "run", profile=profile_path)
    red, green, blue = np.asarray(Image.open(run.patch))[..., :3].mean((0, 1))
    assert run.success_rate > 0.85
    assert blue > max(red, green) + 10
    assert (run.folder / "profile.json").read_bytes() == profile_path.read_bytes()
