"""Measurement of a printed patch in a photo: pose, exposure, blur and colour fidelity."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch
from PIL import Image
from skimage.color import rgb2lab

from physpatch.calibration.color import compute_ciede2000
from physpatch.config import Region, TransformRanges
from physpatch.eot.frames import FrameGeometry
from physpatch.eot.geometry import estimate_pose
from physpatch.eot.printer import PrinterModel
from physpatch.eot.surfaces import Plane, Surface, create_surface, warp_onto_surface
from physpatch.evaluation.localization import NO_BEND, SEARCH_SIDE_PX, PatchLocalizer
from physpatch.evaluation.patch_template import PatchTemplate
from physpatch.imaging.artwork import Artwork
from physpatch.imaging.conversion import downscale_image, to_image
from physpatch.imaging.fiducials import Points
from physpatch.imaging.planar import (
    Array,
    apply_gaussian_blur,
    estimate_blur_sigma,
    make_rectangle,
    rectify_quadrilateral,
)
from physpatch.io.artwork import read_artwork
from physpatch.io.records import load_profile
from physpatch.models.preprocessing import Preprocessing, Size
from physpatch.schemas.evaluations import PatchMeasurement
from physpatch.schemas.profiles import PrinterProfile
from physpatch.schemas.runs import PROFILE_FILENAME, Run

BLUR_TEMPLATE_PX = 128
COLOR_TEMPLATE_PX = 32
MAX_BLUR_SIGMA_PX = 12  # In pixels of the blur template.
BLUR_FLOOR_PX = 0.3  # Resampling makes even a sharp photo measure this `blur_px`.
CIELAB_OFFSET = 2  # Keeps the contrast and chroma ratios stable for uniform or grey artwork.

REFERENCE_GRAY = 0.85  # Exposure is measured at this level, where printers differ least.
SRGB_OFFSET = 0.055  # With this offset added, a change of illumination is a pure gain in sRGB.
SHADOW_QUANTILE = 0.3  # Samples darker than this quantile do not affect the exposure.
HIGHLIGHT_LEVEL = 0.96  # Brighter samples may be clipped.
SLOPE_REGULARIZATION = 0.005
MIN_EXPOSURE = 0.01


@dataclass(frozen=True)
class Observation:
    """A patch that was located in a photo.

    Attributes:
        measurement: The values that are stored in the results.
        outline: `(4, 2)` corners as fractions of the photo, clockwise from the top left.
        aspect: The patch's height divided by its width.
        rectified_patch: The patch region of the photo, warped to a frontal view.
        predicted_rgb: `(N, 3)` colours in [0, 1] that the printer model predicts.
        measured_rgb: `(N, 3)` colours of the photo at the same positions.
    """

    measurement: PatchMeasurement
    outline: Points
    aspect: float
    rectified_patch: Image.Image
    predicted_rgb: Array
    measured_rgb: Array


class _ColorDeviation(NamedTuple):
    contrast: float  # The ratio of the standard deviations of lightness.
    saturation: float  # The ratio of the mean chromas.
    tint: float  # The distance between the mean colours in the a*b* plane.


class PatchMeasurer:
    """Locate a patch in photos, and compare it with the printer model's prediction.

    Args:
        patch: The patch as it was sent to the printer.
        ranges: The EOT ranges that the patch was optimised for.
        profile: The printer's profile, or None for a generic printer.
        preprocessing: The model's preprocessing. Blur and visibility refer to its output.
        surface: The surface under the patch. The default is a plane.
        object_size: The width and height of the object's box, in patch widths, if it is known.
    """

    def __init__(
        self,
        patch: Artwork,
        ranges: TransformRanges,
        profile: PrinterProfile | None,
        preprocessing: Preprocessing,
        surface: Surface | None = None,
        object_size: tuple[float, float] | None = None,
    ) -> None:
        self.patch = patch
        self.ranges = ranges
        self.profile = profile
        self.surface = surface or Plane()
        self._preprocessing = preprocessing
        self._object_size = object_size

        width_px = round(2 * BLUR_TEMPLATE_PX / patch.aspect**0.5)
        colors = patch.cut_out().resize_to_width(width_px).colors
        printed_colors = PrinterModel(profile).simulate_median_print(colors, ranges)
        rgba = torch.cat([printed_colors, patch.resize_to_width(width_px).alpha], 1)
        render_patch = cache(
            lambda bend_deg: to_image(warp_onto_surface(rgba, self.surface, bend_deg))
        )
        self.predicted_print = render_patch(NO_BEND)
        self._get_template = cache(
            lambda bend_deg, side_px: PatchTemplate.from_image(render_patch(bend_deg), side_px)
        )
        self._localizer = PatchLocalizer(render_patch, ranges, is_curved=self.surface != Plane())

    @classmethod
    def from_run(cls, run: Run, preprocessing: Preprocessing) -> Self:
        return cls(
            patch=read_artwork(run.patch),
            ranges=run.settings.transforms,
            profile=load_run_profile(run),
            preprocessing=preprocessing,
            surface=create_surface(run.settings.size_mm, run.settings.wrap_mm),
            object_size=run.object_size,
        )

    def measure_photo(self, photo: Image.Image, full_size: Size) -> Observation | None:
        """Return the patch's measurements, or None if it is not found.

        Args:
            photo: An RGB photo, which may have been decoded at a reduced resolution.
            full_size: The original width and height, to which the reported corners refer.
        """
        photo = downscale_image(photo, SEARCH_SIDE_PX)
        location = self._localizer.locate_patch(photo)
        if location is None:
            return None
        pixels = np.asarray(photo)
        outline = location.corners / photo.size

        blur_template = self._get_template(location.bend_deg, BLUR_TEMPLATE_PX)
        rectified = rectify_quadrilateral(pixels, location.corners, blur_template.size)
        sigma_px = estimate_blur_sigma(
            blur_template.colors.mean(2),
            rectified.mean(2, np.float32),
            blur_template.mask,
            MAX_BLUR_SIGMA_PX,
        )

        color_template = self._get_template(location.bend_deg, COLOR_TEMPLATE_PX)
        color_sigma_px = sigma_px * COLOR_TEMPLATE_PX / BLUR_TEMPLATE_PX
        predicted = apply_gaussian_blur(color_template.colors, color_sigma_px)
        measured = rectify_quadrilateral(pixels, location.corners, color_template.size)
        predicted_rgb = predicted[color_template.mask]
        measured_rgb = measured[color_template.mask] / 255
        exposure = _estimate_exposure(predicted_rgb.mean(1), measured_rgb.mean(1))
        matched_colors = _match_exposures(predicted_rgb, measured_rgb, exposure)
        deviation = _compute_color_deviation(*matched_colors)

        area_px, visible_area_px = self._compute_input_areas(outline, photo.size)
        measurement = PatchMeasurement(
            **dict(estimate_pose(location.corners, self.patch.aspect, photo.size)),
            corners=(outline * full_size).round(1).tolist(),
            exposure=round(exposure, 3),
            blur_px=round(sigma_px * (area_px / blur_template.mask.size) ** 0.5, 3),
            colour_error=round(compute_ciede2000(*matched_colors).mean(), 2),
            visible=round(visible_area_px / area_px, 3),
            bend_deg=location.bend_deg,
            contrast=deviation.contrast,
            saturation=deviation.saturation,
            tint=deviation.tint,
        )
        return Observation(
            measurement=measurement,
            outline=outline,
            aspect=self.patch.aspect,
            rectified_patch=Image.fromarray(rectified),
            predicted_rgb=predicted_rgb,
            measured_rgb=measured_rgb,
        )

    def estimate_object_box(
        self, observation: Observation | None, photo_size: Size
    ) -> Region | None:
        """Return a box of `object_size` centred on the patch, as fractions of the photo.

        The result is None if the patch was not found or the object's size is unknown.
        """
        if not (observation and self._object_size):
            return None
        patch_width_px = observation.measurement.scale * min(photo_size)
        half_size = np.multiply(self._object_size, patch_width_px / 2) / photo_size
        center = observation.outline.mean(0)
        left, top = (center - half_size).clip(0, 1).tolist()
        right, bottom = (center + half_size).clip(0, 1).tolist()
        return left, top, right, bottom

    def _compute_input_areas(self, outline: Points, photo_size: Size) -> tuple[float, float]:
        """Return the patch's area in model input pixels, before and after the model's crop."""
        geometry = FrameGeometry.from_sizes([photo_size], self._preprocessing)
        input_corners = geometry.map_to_input(torch.from_numpy(outline)[None], torch.tensor([0]))
        patch_polygon = np.asarray(input_corners[0], np.float32)
        input_size = self._preprocessing.get_input_size(photo_size)
        input_polygon = np.asarray(make_rectangle(*input_size), np.float32)
        visible_area_px, _ = cv2.intersectConvexConvex(patch_polygon, input_polygon)
        return cv2.contourArea(patch_polygon), visible_area_px


def load_run_profile(run: Run) -> PrinterProfile | None:
    """Return the printer profile that is stored with `run`, or None if it used none."""
    return load_profile(run.folder / PROFILE_FILENAME) if run.settings.profiled else None


def _estimate_exposure(predicted_gray: Array, measured_gray: Array) -> float:
    """Return the gain at `REFERENCE_GRAY`, from a log-log regression of `(N,)` grey levels.

    A printer that darkens the midtones changes the regression's slope, and not this gain.
    """
    is_light = predicted_gray >= np.quantile(predicted_gray, SHADOW_QUANTILE)
    is_unclipped = measured_gray <= max(HIGHLIGHT_LEVEL, np.median(measured_gray))
    is_usable = is_light & is_unclipped
    if not is_usable.any():
        return float(measured_gray.mean() / predicted_gray.mean())
    log_predicted = np.log(predicted_gray[is_usable] + SRGB_OFFSET)
    log_measured = np.log(measured_gray[is_usable] + SRGB_OFFSET)
    # Low-contrast artwork barely constrains the slope, so ridge regression shrinks it towards 1.
    covariance = np.mean((log_predicted - log_predicted.mean()) * (log_measured - log_predicted))
    slope = 1 + covariance / (log_predicted.var() + SLOPE_REGULARIZATION)
    log_reference = np.log(REFERENCE_GRAY + SRGB_OFFSET)
    reference_level = np.exp(log_measured.mean() + slope * (log_reference - log_predicted.mean()))
    return max(float(reference_level - SRGB_OFFSET) / REFERENCE_GRAY, MIN_EXPOSURE)


def _match_exposures(
    predicted_rgb: Array, measured_rgb: Array, exposure: float
) -> tuple[Array, Array]:
    """Scale the darker of two `(N, 3)` arrays to the other's exposure, so that both clip alike."""
    return (
        (predicted_rgb * max(exposure, 1)).clip(0, 1),
        (measured_rgb / min(exposure, 1)).clip(0, 1),
    )


def _compute_color_deviation(predicted_rgb: Array, measured_rgb: Array) -> _ColorDeviation:
    """Compare two `(N, 3)` arrays of colours at the same exposure, in CIELAB."""
    predicted_lab, measured_lab = rgb2lab(predicted_rgb), rgb2lab(measured_rgb)
    ratios = np.divide(
        _compute_contrast_and_chroma(measured_lab), _compute_contrast_and_chroma(predicted_lab)
    )
    contrast, saturation = ratios.round(3).tolist()
    tint = np.linalg.norm(measured_lab[:, 1:].mean(0) - saturation * predicted_lab[:, 1:].mean(0))
    return _ColorDeviation(contrast, saturation, round(float(tint), 2))


def _compute_contrast_and_chroma(lab: Array) -> tuple[float, float]:
    return lab[:, 0].std() + CIELAB_OFFSET, np.hypot(*lab[:, 1:].T).mean() + CIELAB_OFFSET
