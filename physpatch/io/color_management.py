"""Conversion of decoded images to 8-bit sRGB, by ICC profile or by ITU-T H.273 colour tags."""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms

from physpatch.errors import UserError
from physpatch.io.files import PathLike

TIFF_SIGNED_INTEGER_FORMAT = 2  # A value of TIFF's SampleFormat tag.
MAX_CHUNK_SAMPLES = 2**22  # This bounds the memory of the floating-point gamut conversion.

# These are H.273 code points. The sRGB sets include those that are close enough to be read as sRGB.
BT709 = 1
SRGB_PRIMARIES = (0, 1, 2, 5, 6)
SRGB_TRANSFER_FUNCTIONS = (0, 1, 2, 4, 6, 13, 14, 15)
# Each entry has the CIE xy chromaticities of the red, green and blue primaries.
WIDE_GAMUT_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}


def read_color_primaries(image: Image.Image, path: PathLike) -> int:
    """Return the H.273 colour primaries of the open file `image`, or `BT709` if it has no tags.

    HEIC and AVIF files may specify their colour space by these tags (nclx) instead of a profile.

    Raises:
        UserError: The file has no ICC profile, and its tags specify HDR or unsupported primaries.
    """
    tags = image.info.get("nclx_profile", {})
    primaries = tags.get("color_primaries", BT709)
    transfer_function = tags.get("transfer_characteristics", BT709)
    if image.format == "AVIF":  # Pillow does not expose an AVIF file's tags.
        import av

        with av.open(str(Path(path).absolute())) as container:
            codec = container.streams.video[0].codec_context
            primaries, transfer_function = codec.color_primaries, codec.color_trc

    has_known_primaries = primaries in SRGB_PRIMARIES or primaries in WIDE_GAMUT_PRIMARIES
    is_supported = has_known_primaries and transfer_function in SRGB_TRANSFER_FUNCTIONS
    if not (is_supported or image.info.get("icc_profile")):
        raise UserError(
            f"Cannot read {path}: it is HDR or has an unsupported colour space (H.273 primaries "
            f"{primaries}, transfer function {transfer_function}).\nExport it as sRGB."
        )
    return int(primaries)


def convert_to_srgb(image: Image.Image, name: str, primaries: int = BT709) -> Image.Image:
    """Return a copy of `image` in 8-bit sRGB without metadata: RGBA if it has alpha, else RGB.

    Args:
        image: A decoded image in any mode.
        name: The name of the image in an error message.
        primaries: The H.273 colour primaries, which apply if there is no usable ICC profile.
    """
    icc_profile = image.info.get("icc_profile")
    image = _convert_to_8_bits(image, name)
    srgb_image = _apply_icc_profile(image, icc_profile) if icc_profile else None
    if srgb_image is None:
        srgb_image = _convert_primaries(image.convert("RGB"), primaries)
    if image.has_transparency_data:
        srgb_image.putalpha(image.convert("RGBA").getchannel("A"))
    srgb_image.info = {}
    return srgb_image


def _convert_to_8_bits(image: Image.Image, name: str) -> Image.Image:
    """Rescale high-bit-depth greyscale, which `Image.convert` would clip instead."""
    tiff_tags = getattr(image, "tag_v2", {})
    is_signed = TIFF_SIGNED_INTEGER_FORMAT in tiff_tags.get(ExifTags.Base.SampleFormat, ())
    if image.mode.startswith("I;16") and not is_signed:
        bit_depth = tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        return Image.fromarray((np.asarray(image) >> (bit_depth - 8)).astype(np.uint8))
    if image.mode == "I" and image.format == "PPM":  # Pillow scales a PGM's maxval to 65535.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "F":
        samples = np.asarray(image)
        if samples.min() >= 0 and samples.max() <= 1:
            return Image.fromarray((255 * samples).round().astype(np.uint8))
    if is_signed or image.mode in ("I", "F"):
        sample_type = "floating-point" if image.mode == "F" else "signed or 32-bit integer"
        raise UserError(
            f"Cannot read {name}: it has {sample_type} samples with no defined white level.\n"
            "Convert it to unsigned 8-bit or 16-bit samples, or to floats from 0 to 1."
        )
    return image


def _apply_icc_profile(image: Image.Image, icc_profile: bytes) -> Image.Image | None:
    """Return `image` as sRGB, or None if the profile is for another colour space."""
    if image.mode == "CMYK":
        mode = color_space = "CMYK"
    elif image.mode != "P" and Image.getmodebase(image.mode) == "L":
        mode, color_space = "L", "GRAY"
    else:
        mode = color_space = "RGB"
    profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
    # Editors leave an RGB profile on images that they convert to greyscale, and viewers ignore it.
    if profile.profile.xcolor_space.strip() != color_space:
        return None
    srgb_profile = ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(image.convert(mode), profile, srgb_profile, outputMode="RGB")


def _convert_primaries(image: Image.Image, primaries: int) -> Image.Image:
    """Return an RGB image with wide-gamut `primaries` as sRGB, and any other unchanged."""
    if primaries not in WIDE_GAMUT_PRIMARIES:
        return image
    from skimage.color import rgb2xyz, xyz2rgb

    chromaticities = np.array([(x, y, 1 - x - y) for x, y in WIDE_GAMUT_PRIMARIES[primaries]]).T
    white_point = rgb2xyz(np.ones(3))
    rgb_to_xyz = chromaticities * np.linalg.solve(chromaticities, white_point)
    # The luminance of each grey level is a lookup table that linearises the sRGB transfer function.
    gray_ramp = np.linspace(0, 1, 256)[:, None].repeat(3, 1)
    linear_levels = rgb2xyz(gray_ramp)[:, 1].astype(np.float32)

    pixels = np.array(image)
    for rows in np.array_split(pixels, pixels.size // MAX_CHUNK_SAMPLES + 1):
        rows[:] = (255 * xyz2rgb(linear_levels[rows] @ rgb_to_xyz.T.astype(np.float32))).round()
    return Image.fromarray(pixels)
