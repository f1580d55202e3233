"""A reference printer and camera with known parameters, independent of `physpatch.eot`."""

import cv2
import numpy as np
import pypdfium2
from PIL import Image
from skimage import data

# These are the corners of a tilted page in a 1000 x 1000 photo.
TILTED_CORNERS = [(190, 60), (800, 110), (770, 950), (140, 900)]
ANTIALIAS_SIGMA_PX = 0.8
SRGB_OFFSET = 0.055
SRGB_GAMMA = 2.4


def simulate_printer(colors):
    """Return `(..., 3)` colours with gamma 1.5, a raised black level and red-to-green crosstalk."""
    return 0.1 + 0.9 * (colors @ [[1, 0.2, 0], [0, 0.8, 0], [0, 0, 1]]) ** 1.5


def render_pdf_page(pdf, scale=2):
    """Rasterise the first page at `scale` pixels per point."""
    return pypdfium2.PdfDocument(pdf)[0].render(scale=scale).to_pil().convert("RGB")


def load_cat_image():
    return Image.fromarray(data.chelsea()[:, 75:375])


def make_backdrop(size=(1000, 1000)):
    return Image.fromarray(data.astronaut()).resize(size)


def simulate_photo(
    image, corners, background=None, *, printer=None, stops=0, shading=0, blur_px=0.7
):
    """Return a photo of `image` printed and composited onto `background`.

    Args:
        corners: Pixels from the photo's outer corner, clockwise from the image's top left.
        printer: A function from input colours to printed colours.
        stops: The exposure compensation.
        shading: The amplitude of a vertical variation in the illumination.
        blur_px: The Gaussian sigma of the lens blur.
    """
    background_pixels = np.asarray(background or make_backdrop()) / 255
    height, width = background_pixels.shape[:2]
    corners = np.float32(corners)

    side_px = int(2 * np.ptp(corners, axis=0).max())
    colors = np.asarray(image.convert("RGB").resize((side_px, side_px))) / 255
    if printer:
        colors = printer(colors)
    rgba = np.dstack([colors, np.ones((side_px, side_px))])
    rgba = cv2.GaussianBlur(rgba, (0, 0), ANTIALIAS_SIGMA_PX)
    source_corners = np.float32([(0, 0), (side_px, 0), (side_px, side_px), (0, side_px)])
    homography = cv2.getPerspectiveTransform(source_corners - 0.5, corners - 0.5)
    rgba = cv2.warpPerspective(rgba, homography, (width, height))
    pixels = rgba[..., :3] + background_pixels * (1 - rgba[..., 3:])

    gain = 2**stops * (1 + shading * np.sin(np.linspace(-1.5, 2.5, height)))[:, None, None]
    # This applies `gain` to linear light without decoding the sRGB values.
    pixels = (pixels + SRGB_OFFSET) * gain ** (1 / SRGB_GAMMA) - SRGB_OFFSET
    pixels = cv2.GaussianBlur(pixels, (0, 0), blur_px)
    return Image.fromarray((255 * pixels.clip(0, 1)).round().astype(np.uint8))


def make_square_corners(center, width, rotation_deg=0, foreshortening=1):
    """Return the corners of a square, scaled in x by `foreshortening` and then rotated."""
    half_size = (width * foreshortening / 2, width / 2)
    offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * half_size
    angle = np.radians(rotation_deg)
    return offsets @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] + center
