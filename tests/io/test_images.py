import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from physpatch import UserError
from physpatch.imaging.conversion import composite_on_white, encode_image
from physpatch.io.images import read_image, read_image_size

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def make_quadrant_image():
    """Return a 64 x 32 image that is red at the top left, green at the top right, else black."""
    image = Image.new("RGB", (64, 32))
    image.paste((255, 0, 0), (0, 0, 32, 16))
    image.paste((0, 255, 0), (32, 0, 64, 16))
    return image


def make_rotated_exif():
    """Return EXIF data that has a GPS tag and requests a clockwise rotation by 90 degrees."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] = "N"
    return exif.tobytes()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic", "avif"])
def test_read_image_applies_orientation_and_strips_metadata(tmp_path, suffix):
    path = tmp_path / f"photo.{suffix}"
    make_quadrant_image().rotate(90, expand=True).save(path, exif=make_rotated_exif(), quality=95)
    image = read_image(path)
    assert image.size == (64, 32)
    assert np.allclose(image.getpixel((10, 6)), (255, 0, 0), atol=12)
    assert np.allclose(image.getpixel((50, 6)), (0, 255, 0), atol=12)
    assert not image.info
    assert not image.getexif()


@pytest.mark.parametrize("suffix", ["jpg", "tif", "heic", "avif"])
def test_read_image_size_applies_orientation(tmp_path, suffix):
    path = tmp_path / f"photo.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    make_quadrant_image().save(path, exif=exif.tobytes())
    assert read_image_size(path) == read_image(path).size == (32, 64)


def test_read_image_applies_icc_profile(tmp_path):
    # This profile swaps the red and blue primaries, so (255, 0, 0) is blue.
    swapped_profile = (
        SRGB_PROFILE.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    )
    Image.new("RGBA", (4, 4), (255, 0, 0, 77)).save(tmp_path / "a.png", icc_profile=swapped_profile)
    assert np.allclose(read_image(tmp_path / "a.png").getpixel((0, 0)), (0, 0, 255, 77), atol=1)


def test_read_image_ignores_rgb_profile_on_grayscale_image(tmp_path):
    Image.new("L", (4, 4), 90).save(tmp_path / "a.png", icc_profile=SRGB_PROFILE)
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (90, 90, 90)


def test_read_image_rescales_16_bit_grayscale(tmp_path):
    Image.fromarray(np.array([[0, 0x4000, 0xFFFF]], np.uint16)).save(tmp_path / "a.png")
    assert np.asarray(read_image(tmp_path / "a.png"))[0, :, 1].tolist() == [0, 64, 255]


def test_read_image_rescales_float_tiff_in_unit_range(tmp_path):
    Image.fromarray(np.float32([[0, 0.25, 1]])).save(tmp_path / "a.tif")
    assert np.asarray(read_image(tmp_path / "a.tif"))[0, :, 0].tolist() == [0, 64, 255]


@pytest.mark.parametrize(
    "samples", [np.float32([[0, 900]]), np.int32([[0, 2**20]]), np.int16([[-5, 5]])]
)
def test_read_image_rejects_tiff_without_white_level(tmp_path, samples):
    Image.fromarray(samples).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match=r"a\.tif.*no defined white level"):
        read_image(tmp_path / "a.tif")


def test_transparent_palette_entry_composites_to_white(tmp_path):
    image = Image.new("P", (2, 1))
    image.putpalette([0, 0, 0, 10, 20, 30])
    image.putpixel((1, 0), 1)
    image.save(tmp_path / "a.png", transparency=0)
    pixels = np.asarray(composite_on_white(read_image(tmp_path / "a.png")))
    assert pixels.tolist() == [[[255, 255, 255], [10, 20, 30]]]


@pytest.mark.parametrize("fraction", [0, 0.7])
def test_read_image_names_empty_or_truncated_file(tmp_path, fraction):
    content = encode_image(Image.effect_noise((200, 200), 50), "JPEG")
    (tmp_path / "truncated.jpg").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(UserError, match=r"truncated\.jpg"):
        read_image(tmp_path / "truncated.jpg")


def test_read_image_does_not_decode_heic_thumbnail(tmp_path):
    make_quadrant_image().resize((512, 256)).save(tmp_path / "a.heic", thumbnails=[128])
    assert read_image(tmp_path / "a.heic", min_side_px=32).size == (512, 256)


def test_read_image_converts_display_p3_heic_and_rejects_hdr(tmp_path):
    tags = {"color_primaries": 12, "matrix_coefficients": 6, "full_range_flag": 1, "quality": -1}
    image = Image.new("RGB", (64, 64), (234, 51, 35))  # This is sRGB's pure red in Display P3.
    image.save(tmp_path / "p3.heic", transfer_characteristics=13, **tags)
    assert np.allclose(read_image(tmp_path / "p3.heic").getpixel((9, 9)), (255, 0, 0), atol=8)
    image.save(tmp_path / "pq.heic", transfer_characteristics=16, **tags)
    with pytest.raises(UserError, match="HDR"):
        read_image(tmp_path / "pq.heic")


@pytest.mark.parametrize(
    ("name", "content", "expected_pixel"),
    [
        ("a.ppm", b"P6 1 1 255\n\x0a\x14\x1e", (10, 20, 30)),
        ("a.pgm", b"P5 1 1 255\n\x5a", (90, 90, 90)),
        ("a.pgm", b"P5 1 1 65535\n\x40\x00", (64, 64, 64)),
        ("a.pgm", b"P2 1 1 1023\n1023\n", (255, 255, 255)),
    ],
)
def test_read_image_decodes_netpbm(tmp_path, name, content, expected_pixel):
    (tmp_path / name).write_bytes(content)
    assert read_image(tmp_path / name).getpixel((0, 0)) == expected_pixel


def test_read_image_accepts_200_megapixels(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "large.jpg")
    assert read_image(tmp_path / "large.jpg", min_side_px=512).size == (2040, 1530)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side_px", [16_000, 60_000])
def test_read_image_rejects_oversized_image_from_header(tmp_path, side_px):
    content = bytearray(encode_image(make_quadrant_image()))
    # These offsets are the dimensions and the CRC of the PNG's IHDR chunk.
    content[16:24] = struct.pack(">2I", side_px, side_px)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "oversized.png").write_bytes(content)
    with pytest.raises(UserError, match=r"(?s)pixels.*250 megapixels"):
        read_image(tmp_path / "oversized.png")
