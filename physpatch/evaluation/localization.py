"""Markerless localisation of a known patch in a photo.

Each candidate from `candidates` is refined by coarse-to-fine ECC (enhanced correlation
coefficient) alignment: first an affine warp, then a homography. A result is accepted only if the
high-pass images of the patch and of the rectified photo correlate.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from PIL import Image

from physpatch.config import TransformRanges
from physpatch.evaluation.candidates import KeypointMatcher, TemplateMatcher
from physpatch.evaluation.patch_template import PatchTemplate
from physpatch.imaging.fiducials import Points
from physpatch.imaging.planar import (
    Array,
    apply_gaussian_blur,
    apply_homography,
    compute_correlation,
    compute_edge_lengths,
    compute_homography,
    estimate_blur_sigma,
    make_rectangle,
    rectify_quadrilateral,
)

# The camera's horizontal and vertical angle to a patch on a cylinder, in degrees.
BendAngles = tuple[float, float]
NO_BEND: BendAngles = (0, 0)
BEND_STEPS_DEG = 12, 6, 3

SEARCH_SIDE_PX = 1024  # Callers should downscale photos to this short side.
SIFT_SIDE_PX = 0.7 * SEARCH_SIDE_PX
COARSE_TEMPLATE_PX = 36
FINE_TEMPLATE_PX = 64

MIN_COARSE_CORRELATION = 0.55  # A candidate needs this to proceed to the fine alignment.
MIN_FINE_CORRELATION = 0.78  # A candidate needs this to be accepted.
EARLY_STOP_CORRELATION = 0.88  # Above this, the remaining candidates are skipped.

MAX_ECC_ROUNDS = 3  # The photo is rectified again after each round.
ECC_CRITERIA = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-4
ECC_FILTER_SIZE = 1  # A kernel size of 1 disables OpenCV's Gaussian prefilter.
ECC_TOLERANCE_PX = 0.5  # The rounds end when no corner moves this far, in template pixels.
COARSE_BLUR_SIGMA_PX = 0.5
MAX_FINE_BLUR_SIGMA_PX = 4

MIN_AREA_PX = 16**2  # Smaller regions can correlate by chance.
MAX_AREA_FRACTION = 4  # Relative to the photo's area.
MIN_FORESHORTENING = 0.12
MAX_OPPOSITE_EDGE_RATIO = 2


@dataclass(frozen=True)
class PatchLocation:
    """The result of aligning the patch to a photo.

    Attributes:
        corners: `(4, 2)` corners of the patch's flat outline in pixels, clockwise from top left.
        correlation: The correlation of the high-pass images, or 0 if the alignment failed.
        bend_deg: The viewing angles that fit best, if the surface is curved.
    """

    corners: Points
    correlation: float
    bend_deg: BendAngles = NO_BEND


class PatchLocalizer:
    """Locate one patch in photos, first near the poses of `ranges` and then in any pose.

    Args:
        render_patch: Returns the RGBA patch as it appears from the given bend angles.
        ranges: The expected scales and rotations.
        is_curved: Whether the patch is on a cylinder, so that the bend must be estimated too.
    """

    def __init__(
        self,
        render_patch: Callable[[BendAngles], Image.Image],
        ranges: TransformRanges,
        is_curved: bool,
    ) -> None:
        patch = render_patch(NO_BEND)
        self._is_curved = is_curved
        self._aspect = patch.height / patch.width
        self._template_matcher = TemplateMatcher(patch, ranges)
        self._keypoint_matcher = KeypointMatcher(patch, SIFT_SIDE_PX)
        self._coarse_template = PatchTemplate.from_image(patch, COARSE_TEMPLATE_PX)
        self._get_fine_template = cache(
            lambda bend_deg: PatchTemplate.from_image(render_patch(bend_deg), FINE_TEMPLATE_PX)
        )

    def locate_patch(self, photo: Image.Image) -> PatchLocation | None:
        """Return the best location in an RGB photo, or None if no candidate is accepted."""
        pixels = np.asarray(photo)
        best_location = None
        best_correlation = MIN_FINE_CORRELATION
        for candidate in self._iter_candidates(np.asarray(photo.convert("L"))):
            corners, correlation = self._align_template(
                pixels, candidate, self._coarse_template, is_fine=False
            )
            if correlation > MIN_COARSE_CORRELATION:
                location = self._refine_location(pixels, corners)
                if location.correlation > best_correlation:
                    best_location = location
                    best_correlation = location.correlation
            if best_correlation > EARLY_STOP_CORRELATION:
                break
        return best_location

    def _iter_candidates(self, gray: Array) -> Iterator[Points]:
        """Yield candidates lazily, so that an early stop skips the keypoint detection."""
        yield from self._template_matcher.find_candidates(gray)
        yield from self._keypoint_matcher.find_candidates(gray)

    def _refine_location(self, pixels: Array, corners: Points) -> PatchLocation:
        """Run the fine alignment, with a compass search over the bend if the surface is curved."""
        best = self._align_bent_patch(pixels, corners, NO_BEND)
        if not self._is_curved:
            return best
        for step in BEND_STEPS_DEG:
            for horizontal_step, vertical_step in (0, step), (0, -step), (step, 0), (-step, 0):
                bend_deg = best.bend_deg[0] + horizontal_step, best.bend_deg[1] + vertical_step
                location = self._align_bent_patch(pixels, best.corners, bend_deg)
                if location.correlation > best.correlation:
                    best = location
        return best

    def _align_bent_patch(
        self, pixels: Array, corners: Points, bend_deg: BendAngles
    ) -> PatchLocation:
        template = self._get_fine_template(bend_deg)
        corners, correlation = self._align_template(pixels, corners, template, is_fine=True)
        return PatchLocation(corners, correlation, bend_deg)

    def _align_template(
        self, pixels: Array, corners: Points, template: PatchTemplate, *, is_fine: bool
    ) -> tuple[Points, float]:
        """Refine `corners` by ECC, and return them with the correlation, which is 0 on failure.

        Args:
            pixels: The `(H, W, 3)` uint8 photo.
            corners: The `(4, 2)` initial estimate.
            template: The patch to align.
            is_fine: Whether to fit a homography, the blur and the channel weights. Otherwise,
                only an affine warp is fitted.
        """
        mask = template.mask
        template_corners = make_rectangle(*template.size)
        rectified = rectify_quadrilateral(pixels, corners, template.size).astype(np.float32)
        for _ in range(MAX_ECC_ROUNDS):
            sigma_px = COARSE_BLUR_SIGMA_PX
            if is_fine:
                sigma_px = estimate_blur_sigma(
                    template.colors, rectified, mask, MAX_FINE_BLUR_SIGMA_PX
                )
            expected = template.apply_masked_high_pass(
                apply_gaussian_blur(template.colors, sigma_px)
            )
            observed = template.apply_masked_high_pass(rectified).mean(2)
            warp = _estimate_ecc_warp(expected, observed, mask, is_fine=is_fine)
            if warp is None:
                return corners, 0
            # OpenCV's origin is the first pixel's centre, but `Points` use its top left corner.
            warped_corners = apply_homography(template_corners - 0.5, warp) + 0.5
            template_to_photo = compute_homography(template_corners, corners)
            corners = apply_homography(warped_corners, template_to_photo)
            if not _is_plausible_projection(corners, self._aspect, pixels.shape):
                return corners, 0
            rectified = rectify_quadrilateral(pixels, corners, template.size).astype(np.float32)
            if np.abs(warped_corners - template_corners).max() < ECC_TOLERANCE_PX:
                break
        observed = template.apply_masked_high_pass(rectified)
        return corners, compute_correlation(expected[mask], observed[mask])


def _estimate_ecc_warp(
    expected: Array, observed: Array, mask: Array, *, is_fine: bool
) -> Array | None:
    """Return the `(3, 3)` warp from `expected` to `observed`, or None if ECC does not converge.

    Args:
        expected: The `(H, W, 3)` high-pass template.
        observed: The `(H, W)` high-pass greyscale image of the rectified photo.
        mask: `(H, W)` bool, true for the pixels to compare.
        is_fine: Whether to fit a homography and channel weights, instead of an affine warp.
    """
    channel_weights = np.ones(3)
    if is_fine:
        # Printing changes each colour's lightness differently. With equal channel weights, that
        # would displace the edges between colours.
        channel_weights = np.linalg.lstsq(expected[mask], observed[mask])[0]
    warp = np.eye(3, dtype=np.float32)
    byte_mask = mask.astype(np.uint8)
    try:
        _, estimated_warp = cv2.findTransformECCWithMask(
            expected @ channel_weights.astype(np.float32),
            observed,
            byte_mask,
            byte_mask,
            warp if is_fine else warp[:2],
            cv2.MOTION_HOMOGRAPHY if is_fine else cv2.MOTION_AFFINE,
            ECC_CRITERIA,
            ECC_FILTER_SIZE,
        )
    except cv2.error:  # OpenCV raises this when the images are uncorrelated.
        return None
    warp[: len(estimated_warp)] = estimated_warp
    return warp


def _is_plausible_projection(corners: Points, aspect: float, photo_shape: tuple[int, ...]) -> bool:
    """Return whether a camera could project a rectangle of height / width `aspect` to `corners`."""
    top, right, bottom, left = compute_edge_lengths(corners) / np.tile([1, aspect], 2)
    # The signed area is negative for a mirrored quadrilateral.
    area = cv2.contourArea(corners.astype(np.float32), oriented=True)
    return bool(
        MIN_AREA_PX < area < MAX_AREA_FRACTION * photo_shape[0] * photo_shape[1]
        and area > MIN_FORESHORTENING * aspect * max(top, right, bottom, left) ** 2
        and max(top / bottom, bottom / top, left / right, right / left) < MAX_OPPOSITE_EDGE_RATIO
    )
