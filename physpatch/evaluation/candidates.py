"""Candidate positions of a patch in a photo, from two complementary matchers.

Multi-scale template matching tolerates blur and low-texture artwork, but covers only poses near
the training ranges. Affine-simulated SIFT (ASIFT) needs texture, but covers any scale, rotation
and tilt. A candidate is a `(4, 2)` array of corners in pixels, clockwise from the top left.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from physpatch.config import TransformRanges
from physpatch.evaluation.patch_template import PatchTemplate
from physpatch.imaging.fiducials import Points
from physpatch.imaging.planar import (
    Array,
    apply_high_pass,
    apply_homography,
    compute_homography,
    make_rectangle,
    rectify_quadrilateral,
    resize_area,
)

# Template matching.
MATCHING_TEMPLATE_PX = 20
MAX_TEMPLATE_CANDIDATES = 3
ROTATION_MARGIN_DEG = 5  # Added to each end of the rotation range.
ROTATION_STEP_DEG = 13
MAX_ROTATION_COUNT = 24
MIN_SCALE_FACTOR = 0.65  # Multiplies the lower end of the scale range.
MAX_SCALE_FACTOR = 1.6  # Multiplies the upper end of the scale range.
LOG_SCALE_STEP = 0.13
MAX_PYRAMID_ZOOM = 0.4  # Larger pyramid levels are skipped.
HIGH_PASS_SIGMA_PX = 3

# Keypoint matching.
SIFT_TEMPLATE_PX = 176
MAX_SIFT_FEATURES = 4000
SIFT_CONTRAST_THRESHOLD = 0.015
SIFT_DESCRIPTOR_LENGTH = 128
# Each simulated tilt is a foreshortening factor and the number of tilt axes to sample.
SIMULATED_TILTS = (1, 1), (0.62, 4), (0.4, 7), (0.26, 10)
MAX_VOTES = 600
VOTE_RADIUS = 0.3  # Two votes agree within this fraction of the patch's diagonal.
VOTE_SHARPNESS = 20  # A vote's weight is exp(VOTE_SHARPNESS * (cosine similarity - 1)).
MAX_KEYPOINT_CANDIDATES = 6


class _WarpedTemplate(NamedTuple):
    """An `(H, W)` greyscale template, its bool mask, and its `(4, 2)` corners in its pixels."""

    gray: Array
    mask: Array
    corners: Points


class _Keypoints(NamedTuple):
    positions: Array  # (N, 2), in pixels
    frames: Array  # (N, 2, 2) similarity transforms that hold the scale and orientation
    descriptors: Array  # (N, 128) RootSIFT, with unit L2 norm


class TemplateMatcher:
    """Match rotated copies of the patch against an image pyramid by normalised correlation.

    Args:
        patch: The RGBA patch.
        ranges: The scales and rotations to search. Both are extended by a margin.
    """

    def __init__(self, patch: Image.Image, ranges: TransformRanges) -> None:
        self._template = PatchTemplate.from_image(patch, MATCHING_TEMPLATE_PX)
        self._ranges = ranges

    def find_candidates(self, gray: Array) -> list[Points]:
        """Return the best matches in an `(H, W)` photo, in descending order of correlation."""
        rotated_templates = [
            _warp_template(self._template, _make_rotation_matrix(rotation_deg))
            for rotation_deg in self._list_rotations_deg()
        ]
        matches = []
        for scale in self._list_scales():
            zoom = self._template.size[0] / (scale * min(gray.shape))
            if zoom >= MAX_PYRAMID_ZOOM:
                continue
            size = round(gray.shape[1] * zoom), round(gray.shape[0] * zoom)
            level = apply_high_pass(resize_area(gray, size).astype(np.float32), HIGH_PASS_SIGMA_PX)
            for template in rotated_templates:
                if np.greater(template.gray.shape, level.shape).any():
                    continue
                high_pass = apply_high_pass(template.gray, HIGH_PASS_SIGMA_PX)
                correlations = _compute_correlation_map(level, high_pass, template.mask)
                _, correlation, _, offset = cv2.minMaxLoc(correlations)
                matches.append((correlation, (template.corners + offset) / size * gray.shape[::-1]))
        matches.sort(key=lambda match: -match[0])
        return [corners for _, corners in matches[:MAX_TEMPLATE_CANDIDATES]]

    def _list_rotations_deg(self) -> Array:
        min_deg, max_deg = self._ranges.rotation_deg
        count = min(round((max_deg - min_deg) / ROTATION_STEP_DEG) + 2, MAX_ROTATION_COUNT)
        return np.linspace(min_deg - ROTATION_MARGIN_DEG, max_deg + ROTATION_MARGIN_DEG, count)

    def _list_scales(self) -> Array:
        min_scale, max_scale = self._ranges.scale
        log_scales = np.arange(
            np.log(MIN_SCALE_FACTOR * min_scale),
            np.log(MAX_SCALE_FACTOR * max_scale),
            LOG_SCALE_STEP,
        )
        scales: Array = np.exp(log_scales)
        return scales


class KeypointMatcher:
    """Match RootSIFT descriptors of simulated tilts, and cluster them by Hough-style voting.

    Args:
        patch: The RGBA patch.
        max_short_side_px: Photos are downscaled to this short side before keypoint detection.
    """

    def __init__(self, patch: Image.Image, max_short_side_px: float) -> None:
        self._patch = patch
        self._max_short_side_px = max_short_side_px

    def find_candidates(self, gray: Array) -> Iterator[Points]:
        """Yield the clusters of votes in an `(H, W)` photo, in descending order of weight.

        A keypoint has a position, a scale and an orientation, so each match votes for all four
        corners of the patch.
        """
        patch_descriptors, relative_corners = self._patch_features
        zoom = min(self._max_short_side_px / min(gray.shape), 1)
        size = round(gray.shape[1] * zoom), round(gray.shape[0] * zoom)
        keypoints = _detect_keypoints(resize_area(gray, size))
        if not (len(patch_descriptors) and len(keypoints.descriptors)):
            return
        similarities = keypoints.descriptors @ patch_descriptors.T
        voter_indices = similarities.max(1).argsort()[-MAX_VOTES:]
        similarities = similarities[voter_indices]
        votes = (
            relative_corners[similarities.argmax(1)] @ keypoints.frames[voter_indices].mT
            + keypoints.positions[voter_indices, None]
        )
        weights = np.exp(VOTE_SHARPNESS * (similarities.max(1) - 1))
        yield from _cluster_votes(votes.reshape(-1, 8) / zoom, weights)

    @cached_property
    def _patch_features(self) -> tuple[Array, Array]:
        """The `(N, 128)` descriptors, and the `(N, 4, 2)` corners in each keypoint's frame."""
        template = PatchTemplate.from_image(self._patch, SIFT_TEMPLATE_PX)
        descriptors, relative_corners = [], []
        for foreshortening, axis_count in SIMULATED_TILTS:
            for axis_deg in np.arange(axis_count) * 180 / axis_count:
                matrix = np.diag([1, foreshortening]) @ _make_rotation_matrix(axis_deg)
                tilted = _warp_template(template, matrix)
                keypoints = _detect_keypoints(tilted.gray, tilted.mask.astype(np.uint8))
                offsets = tilted.corners - keypoints.positions[:, None]
                descriptors.append(keypoints.descriptors)
                relative_corners.append(offsets @ np.linalg.inv(keypoints.frames).mT)
        return np.concatenate(descriptors), np.concatenate(relative_corners)


def _cluster_votes(votes: Array, weights: Array) -> Iterator[Points]:
    """Greedily yield the weighted mean of the heaviest cluster, then remove its votes.

    Args:
        votes: `(N, 8)` flattened corners.
        weights: `(N,)` non-negative weights.
    """
    radii = VOTE_RADIUS * np.linalg.norm(votes[:, :2] - votes[:, 4:6], axis=1)
    is_neighbor = np.linalg.norm(votes[:, None] - votes, axis=2) < radii
    for _ in range(MAX_KEYPOINT_CANDIDATES):
        cluster_weights = is_neighbor[:, (weights @ is_neighbor).argmax()] * weights
        if cluster_weights.any():
            yield (cluster_weights @ votes / cluster_weights.sum()).reshape(4, 2)
        weights = np.where(cluster_weights, 0, weights)


def _make_rotation_matrix(clockwise_deg: float) -> Array:
    return cv2.getRotationMatrix2D((0, 0), -clockwise_deg, 1)[:, :2]


def _warp_template(template: PatchTemplate, matrix: Array) -> _WarpedTemplate:
    """Apply a `(2, 2)` linear transform to the greyscale template, on a canvas that fits it."""
    template_corners = make_rectangle(*template.size)
    corners = template_corners @ matrix.T
    corners -= corners.min(0)
    width, height = np.ceil(corners.max(0)).astype(int).tolist()
    canvas_to_template = compute_homography(corners, template_corners)
    canvas_corners = apply_homography(make_rectangle(width, height), canvas_to_template)
    gray = cv2.cvtColor(template.colors, cv2.COLOR_RGB2GRAY)
    # The warp replicates the border, so the mask needs a border of zeros.
    padded_mask = np.pad(template.mask, 1).astype(np.float32)
    return _WarpedTemplate(
        gray=rectify_quadrilateral(gray, canvas_corners, (width, height)),
        mask=rectify_quadrilateral(padded_mask, canvas_corners + 1, (width, height)) > 0.5,
        corners=corners,
    )


def _compute_correlation_map(image: Array, template: Array, mask: Array) -> Array:
    """Return the masked, normalised cross-correlation of two high-pass images at every offset."""
    template = (template - template[mask].mean()) * mask
    unit_template = template / (np.linalg.norm(template) + 1e-9)
    products = cv2.matchTemplate(image, unit_template, cv2.TM_CCORR)
    energy = cv2.matchTemplate(image**2, mask.astype(np.float32), cv2.TM_CCORR)
    # Adding a variance of one grey level per pixel stops noise in a uniform region from matching.
    correlations: Array = products / np.sqrt(np.abs(energy) + mask.sum())
    return correlations


def _detect_keypoints(gray: Array, mask: Array | None = None) -> _Keypoints:
    """Detect SIFT keypoints in the contrast-stretched image, where the uint8 `mask` is nonzero."""
    stretched = cv2.normalize(gray, np.empty(0), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    sift = cv2.SIFT.create(nfeatures=MAX_SIFT_FEATURES, contrastThreshold=SIFT_CONTRAST_THRESHOLD)
    keypoints, sift_descriptors = sift.detectAndCompute(stretched, mask)
    descriptors = np.reshape(sift_descriptors if keypoints else [], (-1, SIFT_DESCRIPTOR_LENGTH))
    descriptors = descriptors.astype(np.float32)
    frames = [keypoint.size * _make_rotation_matrix(keypoint.angle) for keypoint in keypoints]
    return _Keypoints(
        # OpenCV's origin is the centre of the first pixel, but `Points` use its top left corner.
        positions=np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2)) + 0.5,
        frames=np.reshape(frames, (-1, 2, 2)),
        # RootSIFT is the square root of the L1-normalised descriptor.
        descriptors=np.sqrt(descriptors / (descriptors.sum(1, keepdims=True) + 1e-9)),
    )
