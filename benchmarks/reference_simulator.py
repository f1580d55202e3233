"""The reference simulator: a printer and a phone camera that share no code with physpatch.

It evaluates a patch through a process that the optimiser was not trained on. Its results are
simulated. The CMYK printer needs the ICC profile of Debian's libgs-common.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageCms, ImageOps

CMYK_PROFILE = "/usr/share/color/icc/ghostscript/default_cmyk.icc"
PRINT_SIDE_PX = 1024

# Maps the exponents of the input's red, green and blue to that monomial's sRGB coefficients.
ColorPolynomial = dict[tuple[int, int, int], tuple[float, float, float]]

# An office printer and a phone, fitted to photos of two real prints.
OFFICE_COLOR_POLYNOMIAL: ColorPolynomial = {
    (0, 0, 0): (0.145, 0.15, 0.154),
    (0, 0, 1): (-0.03, 0.144, 0.219),
    (0, 0, 2): (-0.076, -0.085, -0.034),
    (0, 1, 0): (0.203, 0.133, 0.236),
    (0, 1, 1): (-0.054, -0.001, 0.491),
    (0, 2, 0): (-0.164, 0.398, 0.052),
    (1, 0, 0): (0.254, 0.086, -0.047),
    (1, 0, 1): (0.116, -0.101, 0.044),
    (1, 1, 0): (0.094, 0.272, -0.324),
    (2, 0, 0): (0.403, -0.088, 0.134),
}


@dataclass(frozen=True)
class SimulatorConfig:
    """A printer, a camera and a pose distribution. Each pair is a uniform range."""

    scale: tuple[float, float] = (0.2, 0.3)  # the print's width over the photo's short side
    max_shift: float = 0.1  # of the print from the photo's centre, over the short side
    max_roll_deg: float = 12
    max_tilt_deg: float = 25
    dot_gain: float = 1.1  # an exponent; above 1, midtones print darker
    paper_white: tuple[float, float, float] = (0.88, 0.88, 0.91)  # linear reflectance
    max_exposure_stops: float = 0.6
    max_color_cast: float = 0.06
    shading: float = 0.2  # the amplitude of a linear illumination gradient
    blur_px: tuple[float, float] = (0.5, 1.8)
    noise_std: float = 0.008
    jpeg_quality: tuple[int, int] = (80, 95)
    side_px: int = 1024
    color_polynomial: ColorPolynomial | None = None  # replaces the CMYK profile and the paper


OFFICE_PRINTER = SimulatorConfig(color_polynomial=OFFICE_COLOR_POLYNOMIAL)
CMYK_PRINTERS = {
    "Typical": SimulatorConfig(),
    "Pale": SimulatorConfig(dot_gain=0.55, paper_white=(0.92, 0.9, 0.84), max_color_cast=0.12),
    "Recycled paper": SimulatorConfig(dot_gain=1.5, paper_white=(0.72, 0.68, 0.58), shading=0.5),
    "Dark": SimulatorConfig(dot_gain=2.2, noise_std=0.015, max_exposure_stops=0.8),
    "Low-end phone": SimulatorConfig(
        dot_gain=1.8, blur_px=(1.2, 2.2), noise_std=0.02, jpeg_quality=(55, 70)
    ),
}


@dataclass(frozen=True)
class SimulatedPhoto:
    path: Path
    corners: np.ndarray  # (4, 2) pixels, clockwise from the print's top left


def to_linear(srgb: np.ndarray) -> np.ndarray:
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def to_srgb(linear: np.ndarray) -> np.ndarray:
    linear = linear.clip(0, 1)
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def simulate_photos(
    image_path: Path,
    background_paths: Sequence[Path],
    output_directory: Path,
    count: int,
    config: SimulatorConfig = OFFICE_PRINTER,
    seed: int = 0,
) -> Iterator[SimulatedPhoto]:
    """Write `count` JPEGs of a printed image or PDF page, cycling through the backgrounds."""
    rng = np.random.default_rng(seed)
    reflectance = simulate_print(_read_rgba(image_path), config)
    backgrounds = [_read_linear_background(path, config.side_px) for path in background_paths]
    output_directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        background = backgrounds[index % len(backgrounds)]
        corners = _sample_corners(reflectance, background, config, rng)
        photo = _simulate_camera(_composite_print(reflectance, background, corners), config, rng)
        path = output_directory / f"IMG_{index:04d}.jpg"
        photo.save(path, quality=int(rng.integers(*config.jpeg_quality)))
        yield SimulatedPhoto(path, corners)


def simulate_print(image: Image.Image, config: SimulatorConfig) -> np.ndarray:
    """Return the `(H, W, 4)` premultiplied linear reflectance and alpha of an RGBA image."""
    if max(image.size) < PRINT_SIDE_PX:
        image = ImageOps.contain(image, (PRINT_SIDE_PX, PRINT_SIDE_PX), Image.Resampling.BICUBIC)
    pixels = np.asarray(image) / 255
    colors, alpha = pixels[..., :3], pixels[..., 3:]
    if config.color_polynomial:
        printed_colors = sum(
            (colors**exponents).prod(2, keepdims=True) * coefficients
            for exponents, coefficients in config.color_polynomial.items()
        )
        reflectance = to_linear(printed_colors.clip(0, 1))
    else:
        srgb_profile = ImageCms.createProfile("sRGB")
        intent = ImageCms.Intent.RELATIVE_COLORIMETRIC
        cmyk = ImageCms.profileToProfile(
            image.convert("RGB"), srgb_profile, CMYK_PROFILE, intent, "CMYK"
        )
        soft_proof = ImageCms.profileToProfile(cmyk, CMYK_PROFILE, srgb_profile, intent, "RGB")
        printed_colors = (np.asarray(soft_proof) / 255) ** config.dot_gain
        reflectance = to_linear(printed_colors) * config.paper_white
    return np.dstack([reflectance * alpha, alpha]).astype(np.float32)


def _read_rgba(path: Path) -> Image.Image:
    if path.suffix.lower() == ".pdf":
        import pypdfium2

        return pypdfium2.PdfDocument(path)[0].render(scale=2).to_pil().convert("RGBA")
    return Image.open(path).convert("RGBA")


def _read_linear_background(path: Path, side_px: int) -> np.ndarray:
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    photo = ImageOps.cover(photo, (side_px, side_px), Image.Resampling.LANCZOS)
    return to_linear(np.asarray(photo) / 255).astype(np.float32)


def _sample_corners(
    reflectance: np.ndarray,
    background: np.ndarray,
    config: SimulatorConfig,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the print's `(4, 2)` corners under a random pose and a pinhole camera."""
    height, width = background.shape[:2]
    aspect_ratio = reflectance.shape[0] / reflectance.shape[1]
    tilt_deg = rng.uniform(-config.max_tilt_deg, config.max_tilt_deg, 2)
    roll_deg = rng.uniform(-config.max_roll_deg, config.max_roll_deg)
    rotation, _ = cv2.Rodrigues(np.radians([*tilt_deg, roll_deg]))
    unit_square = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]]) / 2
    points = rng.uniform(*config.scale) * (unit_square * [1, aspect_ratio, 0]) @ rotation.T
    projected = points[:, :2] / (1 + points[:, 2:])
    offsets = projected + rng.uniform(-config.max_shift, config.max_shift, 2)
    return (offsets * min(height, width) + [width / 2, height / 2]).astype(np.float32)


def _composite_print(
    reflectance: np.ndarray, background: np.ndarray, corners: np.ndarray
) -> np.ndarray:
    """Warp the print to `corners`, and alpha-composite it over `background` in linear light."""
    width = int(np.linalg.norm(corners[1] - corners[0]))
    height = round(width * reflectance.shape[0] / reflectance.shape[1])
    resized = cv2.resize(reflectance, (width, height), interpolation=cv2.INTER_AREA)
    source_corners = np.float32([[0, 0], [width, 0], [width, height], [0, height]]) - 0.5
    homography = cv2.getPerspectiveTransform(source_corners, corners)
    layer = cv2.warpPerspective(resized, homography, background.shape[1::-1])
    return layer[..., :3] + background * (1 - layer[..., 3:])


def _simulate_camera(
    radiance: np.ndarray, config: SimulatorConfig, rng: np.random.Generator
) -> Image.Image:
    """Apply random shading, exposure, white balance, blur and sensor noise."""
    ramps = [np.linspace(-1, 1, length) * rng.uniform(-0.5, 0.5) for length in radiance.shape[:2]]
    shading = 1 + config.shading * np.add.outer(*ramps)[..., None]
    exposure = 2 ** rng.uniform(-config.max_exposure_stops, config.max_exposure_stops)
    channel_gains = exposure * (1 + rng.uniform(-config.max_color_cast, config.max_color_cast, 3))
    radiance = radiance * shading.astype(np.float32) * channel_gains.astype(np.float32)
    radiance = cv2.GaussianBlur(radiance, (0, 0), rng.uniform(*config.blur_px))
    pixels = to_srgb(radiance) + config.noise_std * rng.standard_normal(radiance.shape, np.float32)
    return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))
