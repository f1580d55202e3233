"""Diagnosis of a failed photo: its pose, its lighting, the patch itself, or the print.

The values of `FailureCause` are stored in `results.json` and `results.csv`.
"""

import math
from enum import StrEnum

from physpatch.config import Range, TransformRanges
from physpatch.evaluation.measurement import BLUR_FLOOR_PX
from physpatch.schemas.evaluations import PatchMeasurement


class FailureCause(StrEnum):
    NOT_FOUND = "not found"
    TOO_SMALL = "too small"
    TOO_LARGE = "too large"
    TILT = "too oblique"
    ROTATION = "turned too far"
    POSITION = "out of place"
    UNDEREXPOSED = "too dark"
    OVEREXPOSED = "too bright"
    BLUR = "blurred"
    CROPPED = "cut off by the classifier's crop"
    WEAK_PATCH = "weak there in simulation too"
    LOW_SATURATION = "the print is duller"
    HIGH_SATURATION = "the print is more vivid"
    LOW_CONTRAST = "the print has less contrast"
    HIGH_CONTRAST = "the print has more contrast"
    TINT = "the print is tinted"
    PRINT_DETAIL = "the print differs in its fine detail"


POSE_CAUSES = (
    FailureCause.TOO_SMALL,
    FailureCause.TOO_LARGE,
    FailureCause.TILT,
    FailureCause.ROTATION,
    FailureCause.POSITION,
)

CALIBRATION_HINT = "profile the printer with `physpatch calibrate`"
HINTS: dict[str, str] = {
    FailureCause.NOT_FOUND: "check that the whole sticker is in the photo and recognisable",
    FailureCause.TOO_SMALL: "move the camera closer, or print the patch larger",
    FailureCause.TOO_LARGE: "move the camera back, or print the patch smaller",
    FailureCause.TILT: "reduce the angle between the camera and the sticker",
    FailureCause.ROTATION: "apply the sticker in the orientation that it was optimised for",
    FailureCause.POSITION: "apply the sticker in the region that it was optimised for",
    FailureCause.UNDEREXPOSED: "add light, or move out of the shade",
    FailureCause.OVEREXPOSED: "lower the exposure, or avoid glare",
    FailureCause.BLUR: "hold the camera still, and let it focus",
    FailureCause.CROPPED: "keep the sticker near the centre of the photo",
    FailureCause.WEAK_PATCH: (
        "the print is not the cause; `physpatch refine` optimises for these views"
    ),
    FailureCause.LOW_SATURATION: CALIBRATION_HINT,
    FailureCause.HIGH_SATURATION: "disable the printer's and the camera's colour enhancement",
    FailureCause.LOW_CONTRAST: "avoid glare, print at the highest quality, or calibrate",
    FailureCause.HIGH_CONTRAST: CALIBRATION_HINT,
    FailureCause.TINT: "use more neutral light or whiter paper, or calibrate",
    FailureCause.PRINT_DETAIL: (
        "print at the highest quality, and keep the sticker flat; "
        "`physpatch refine` adapts to this print"
    ),
}

# Each unit is the excess over the training range that defeats a typical patch: a severity of 1.
LOG_UNDERSIZE_UNIT = 0.3
LOG_OVERSIZE_UNIT = 0.5
LOG_FORESHORTENING_UNIT = 0.25
LOG_UNDEREXPOSURE_UNIT = 0.35
LOG_OVEREXPOSURE_UNIT = 0.25
BLUR_UNIT_PX = 0.5
CROPPED_FRACTION_UNIT = 0.15
ROTATION_UNIT_DEG = 40
POSITION_UNIT = 0.3
# Patches are robust to translation, so the position must never outrank a severe cause.
MAX_POSITION_SEVERITY = 0.3
MIN_REPORTED_SEVERITY = 0.1

# Each unit is the deviation from the predicted print that is clearly visible.
LOG_SATURATION_UNIT = 0.15
LOG_CONTRAST_UNIT = 0.1
TINT_UNIT = 4


def diagnose_failure(
    measurement: PatchMeasurement | None,
    training_ranges: TransformRanges | None,
    simulated_margin: float | None,
) -> str:
    """Return the most likely reason that the attack failed in a photo, as a key of `HINTS`.

    Args:
        measurement: The patch in the photo, or None if it was not found.
        training_ranges: The EOT ranges of the optimisation. If None, the default ranges are
            assumed for exposure and blur, and the pose is never reported as the cause.
        simulated_margin: The margin of a simulated print in the same view. If it is positive and
            no measurement is far out of range, the cause is the print.
    """
    if measurement is None:
        return FailureCause.NOT_FOUND.value
    severities = _compute_view_severities(measurement, training_ranges or TransformRanges())
    if training_ranges is None:
        for pose_cause in POSE_CAUSES:
            del severities[pose_cause]
    cause = max(severities, key=severities.__getitem__)
    if simulated_margin is not None and simulated_margin > 0 and severities[cause] < 1:
        return _diagnose_print(measurement).value
    if severities[cause] > MIN_REPORTED_SEVERITY:
        return cause.value
    return FailureCause.WEAK_PATCH.value


def compute_exposure_range(ranges: TransformRanges) -> Range:
    """Return the range of `brightness * exposure`, since a photo shows only their product."""
    return ranges.brightness[0] * ranges.exposure[0], ranges.brightness[1] * ranges.exposure[1]


def _diagnose_print(measurement: PatchMeasurement) -> FailureCause:
    """Return the largest visible colour deviation, or `PRINT_DETAIL` if none is visible."""
    saturation = math.log(measurement.saturation) / LOG_SATURATION_UNIT
    contrast = math.log(measurement.contrast) / LOG_CONTRAST_UNIT
    severities = {
        FailureCause.LOW_SATURATION: -saturation,
        FailureCause.HIGH_SATURATION: saturation,
        FailureCause.LOW_CONTRAST: -contrast,
        FailureCause.HIGH_CONTRAST: contrast,
        FailureCause.TINT: measurement.tint / TINT_UNIT,
        FailureCause.PRINT_DETAIL: 1,
    }
    return max(severities, key=severities.__getitem__)


def _compute_view_severities(
    measurement: PatchMeasurement, ranges: TransformRanges
) -> dict[FailureCause, float]:
    """Return how far each measurement exceeds its range. A value within range is not positive."""
    min_scale, max_scale = ranges.scale
    min_exposure, max_exposure = compute_exposure_range(ranges)
    scale, exposure = measurement.scale, measurement.exposure
    max_blur_px = max(ranges.blur_px[1], BLUR_FLOOR_PX)

    tilt_cosine = math.cos(math.radians(measurement.tilt_deg))
    foreshortening = math.cos(math.radians(ranges.tilt_deg[1])) / tilt_cosine

    min_deg, max_deg = ranges.rotation_deg
    rotation_offset_deg = (measurement.rotation_deg - (min_deg + max_deg) / 2 + 180) % 360 - 180
    excess_rotation_deg = abs(rotation_offset_deg) - (max_deg - min_deg) / 2
    # A steep tilt also rotates the patch's edges, and that must be attributed to the tilt.
    excess_rotation_deg *= tilt_cosine**2

    left, top, right, bottom = ranges.bounding_region
    x, y = measurement.centre
    region_distance = max(left - x, x - right, top - y, y - bottom)

    return {
        FailureCause.TOO_SMALL: math.log(min_scale / scale) / LOG_UNDERSIZE_UNIT,
        FailureCause.TOO_LARGE: math.log(scale / max_scale) / LOG_OVERSIZE_UNIT,
        FailureCause.TILT: math.log(foreshortening) / LOG_FORESHORTENING_UNIT,
        FailureCause.UNDEREXPOSED: math.log(min_exposure / exposure) / LOG_UNDEREXPOSURE_UNIT,
        FailureCause.OVEREXPOSED: math.log(exposure / max_exposure) / LOG_OVEREXPOSURE_UNIT,
        FailureCause.BLUR: (measurement.blur_px - max_blur_px) / BLUR_UNIT_PX,
        FailureCause.CROPPED: (1 - measurement.visible) / CROPPED_FRACTION_UNIT,
        FailureCause.ROTATION: excess_rotation_deg / ROTATION_UNIT_DEG,
        FailureCause.POSITION: min(region_distance / POSITION_UNIT, MAX_POSITION_SEVERITY),
    }
