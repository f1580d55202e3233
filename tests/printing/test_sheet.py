import numpy as np
import pypdfium2
import pytest
from PIL import Image, ImageDraw

import physpatch
from physpatch import UserError
from tests.support.paths import STORED_DIRECTORY

PX_PER_MM = 20
MM_PER_POINT = 25.4 / 72


def print_image(directory, image, **options):
    image.save(directory / "art.png")
    pdf_path = physpatch.print_sticker(directory / "art.png", out=directory / "out.pdf", **options)
    return pypdfium2.PdfDocument(pdf_path)


def rasterize_page(page):
    image = page.render(scale=PX_PER_MM * MM_PER_POINT).to_pil().convert("RGB")
    return np.asarray(image, dtype=np.int16)


def compute_red_mask(pixels):
    return pixels[..., 0] - pixels[..., 1] > 128


def measure_size_mm(mask):
    """Return the width and height of the bounding box of `mask`."""
    return [(np.ptp(np.flatnonzero(mask.any(axis))) + 1) / PX_PER_MM for axis in (0, 1)]


def extract_embedded_image(page):
    (image_object,) = page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])
    return image_object.get_bitmap().to_pil()


@pytest.mark.parametrize(
    ("size", "paper", "width_mm", "page_size_mm"),
    [
        ("80mm", "a4", 80, (210, 297)),
        ("3in", "letter", 76.2, (215.9, 279.4)),
        ("25cm", "a4", 250, (297, 210)),
    ],
)
def test_sticker_and_page_have_requested_size(tmp_path, size, paper, width_mm, page_size_mm):
    (page,) = print_image(tmp_path, Image.new("RGB", (64, 32), "red"), size=size, paper=paper)
    assert np.array(page.get_size()) * MM_PER_POINT == pytest.approx(page_size_mm, abs=0.01)
    sticker_size_mm = measure_size_mm(compute_red_mask(rasterize_page(page)))
    assert sticker_size_mm == pytest.approx((width_mm, width_mm / 2), abs=0.15)


def test_ruler_is_100_mm_long(tmp_path):
    (page,) = print_image(tmp_path, Image.new("RGB", (8, 8), "red"))
    is_dark = rasterize_page(page)[-30 * PX_PER_MM :, :, 0] < 160
    baseline_row = is_dark[is_dark.sum(1).argmax()]
    assert np.ptp(np.flatnonzero(baseline_row)) / PX_PER_MM == pytest.approx(100, abs=0.2)


def test_cut_line_is_closed_contour_just_outside_alpha(tmp_path):
    disc = Image.new("RGBA", (600, 600))
    ImageDraw.Draw(disc).ellipse((0, 0, 599, 599), "red")
    (page,) = print_image(tmp_path, disc, size="60mm")
    pixels = rasterize_page(page)[: 72 * PX_PER_MM]
    center = np.argwhere(compute_red_mask(pixels)).mean(0)
    is_gray = (np.ptp(pixels, axis=2) < 5) & (pixels[..., 0] < 200)
    offsets = np.argwhere(is_gray) - center
    offsets = offsets[offsets[:, 0] < 31 * PX_PER_MM]  # This excludes the caption below the disc.
    radii_mm = np.hypot(*offsets.T) / PX_PER_MM
    assert 30.1 < radii_mm.min() < radii_mm.max() < 30.7
    angles_deg = np.degrees(np.arctan2(*offsets.T)).astype(int)
    assert len(set(angles_deg)) >= 359


def test_high_resolution_artwork_is_embedded_losslessly(tmp_path):
    artwork = Image.effect_noise((500, 300), 80).convert("RGB")
    (page,) = print_image(tmp_path, artwork, size="40mm")
    assert extract_embedded_image(page).convert("RGB").tobytes() == artwork.tobytes()


def test_low_resolution_artwork_is_interpolated_to_300_dpi(tmp_path):
    (page,) = print_image(tmp_path, Image.effect_noise((16, 16), 80), size="80mm")
    row = np.asarray(extract_embedded_image(page).convert("L")).astype(int)[400]
    assert len(row) >= 80 / 25.4 * 300
    assert np.abs(np.diff(row)).max() < 10


def test_copies_and_controls_overflow_to_second_page(tmp_path):
    pdf_path = physpatch.print_sticker(
        STORED_DIRECTORY / "run", out=tmp_path / "out.pdf", copies=5, control=True
    )
    pages = pypdfium2.PdfDocument(pdf_path)
    text = "".join(page.get_textpage().get_text_range() for page in pages)
    assert len(pages) == 2
    assert text.count("patch") == 5
    assert text.count("control") == 5


def test_size_larger_than_page_is_rejected(tmp_path):
    with pytest.raises(UserError, match="at most 190mm"):
        print_image(tmp_path, Image.new("RGB", (8, 8)), size="200mm")
    assert not (tmp_path / "out.pdf").exists()
