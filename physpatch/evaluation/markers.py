"""Detection of the printed marker in background photos, and the patch placement that it defines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import mode
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch
from PIL import Image

from physpatch.eot.backgrounds import Background
from physpatch.eot.geometry import estimate_pose
from physpatch.eot.placements import BEND_JITTER_DEG
from physpatch.eot.surfaces import Surface, create_surface, warp_onto_surface
from physpatch.errors import UserError, format_option
from physpatch.imaging.conversion import downscale_image, to_image, to_tensor
from physpatch.imaging.fiducials import APRILTAG, ARUCO, Points, detect_fiducials
from physpatch.imaging.hashing import compute_thumbnail_hash
from physpatch.imaging.planar import scale_quadrilateral
from physpatch.io.annotations import AnnotationIndex
from physpatch.io.photos import map_photos
from physpatch.io.sources import ImageSource
from physpatch.printing.marker import CODE_FRACTION, CUT_MARGIN_FACTOR, Marker
from physpatch.schemas.records import Footprint, Placement

DETECTION_SIDE_PX = 1200  # Photos are downscaled to this short side for marker detection.
INPAINT_SCALE = 1.1 * CUT_MARGIN_FACTOR  # The inpainted region's size, relative to the marker.
INPAINT_RADIUS_PX = 3


class MarkerDetection(NamedTuple):
    marker: Marker
    corners: Points  # The (4, 2) corners of the marker's paper, as fractions of the photo.


@dataclass(frozen=True)
class ObjectPhotos:
    """Photos of an unpatched object, either all with a marker or all without one.

    Attributes:
        backgrounds: The photos, without placements.
        markers: One detection for each background, or an empty list if no photo has a marker.
        unmarked_names: The photos that were excluded because only other photos have a detection.
            A marker that the detector missed in them would be visible in the EOT views.
    """

    backgrounds: list[Background]
    markers: list[MarkerDetection]
    unmarked_names: list[str]

    @classmethod
    def from_sources(
        cls,
        sources: Sequence[ImageSource],
        short_side_px: int,
        annotations: AnnotationIndex | None = None,
    ) -> Self:
        """Read photos and videos, detect their markers, and downscale them to `short_side_px`."""
        source_annotations = {
            source: annotations.find_annotations(source) if annotations else ()
            for source in sources
        }

        def read_background(
            source: ImageSource, name: str, photo: Image.Image
        ) -> tuple[Background, MarkerDetection | None]:
            downscaled = downscale_image(photo, short_side_px)
            detection = find_marker(photo)
            background = Background(
                name,
                downscaled,
                inpainted_photo=inpaint_marker(downscaled, detection) if detection else None,
                annotations=source_annotations[source],
                source_hash=compute_thumbnail_hash(photo),
            )
            return background, detection

        photos = map_photos(sources, max(short_side_px, DETECTION_SIDE_PX), read_background)
        markers = [detection for _, detection in photos if detection]
        if not markers:
            return cls([background for background, _ in photos], markers=[], unmarked_names=[])
        return cls(
            backgrounds=[background for background, detection in photos if detection],
            markers=markers,
            unmarked_names=[background.name for background, detection in photos if not detection],
        )

    @property
    def width_mm(self) -> float | None:
        """The sticker width that most markers encode, or None without markers."""
        if not self.markers:
            return None
        return mode(detection.marker.sticker_width_mm for detection in self.markers)

    def place_patch(
        self, silhouette: Image.Image, width_mm: float, wrap_mm: float | None = None
    ) -> list[Background]:
        """Return the backgrounds, each with a placement that covers its marker, if it has one.

        Args:
            silhouette: The patch's alpha channel.
            width_mm: The printed width of the patch.
            wrap_mm: The diameter of the cylinder under the patch, or None for a plane.

        Raises:
            UserError: The patch cannot cover a marker.
        """
        if not self.markers:
            return self.backgrounds
        surface = create_surface(width_mm, wrap_mm)
        coverage = _compute_min_coverage(silhouette, surface) if wrap_mm else silhouette
        return [
            _add_placement(background, detection, coverage, width_mm, surface)
            for background, detection in zip(self.backgrounds, self.markers, strict=True)
        ]


def find_marker(photo: Image.Image) -> MarkerDetection | None:
    """Return the largest physpatch marker in `photo`, or None if it has none."""
    photo = downscale_image(photo, DETECTION_SIDE_PX)
    detections = []
    for family in APRILTAG, ARUCO:
        for code_id, code_corners in detect_fiducials(photo, family).items():
            if marker := Marker.from_code(family, code_id):
                paper_corners = scale_quadrilateral(
                    code_corners, 1 / (CODE_FRACTION * marker.aspect), 1 / CODE_FRACTION
                )
                detections.append(MarkerDetection(marker, paper_corners / photo.size))
    return max(
        detections, key=lambda detection: np.ptp(detection.corners, axis=0).sum(), default=None
    )


def inpaint_marker(photo: Image.Image, detection: MarkerDetection | None) -> Image.Image:
    """Remove the marker by Telea inpainting. Without a detection, return `photo` itself.

    Use the result only to classify the object. A patch that is optimised on it would exploit the
    inpainting artefacts.
    """
    if detection is None:
        return photo
    outline = scale_quadrilateral(detection.corners * photo.size, INPAINT_SCALE, INPAINT_SCALE)
    mask = np.zeros(photo.size[::-1], np.uint8)
    cv2.fillConvexPoly(mask, outline.round().astype(np.int32), 1)
    pixels = cv2.inpaint(np.asarray(photo), mask, INPAINT_RADIUS_PX, cv2.INPAINT_TELEA)
    return Image.fromarray(pixels)


def _compute_min_coverage(silhouette: Image.Image, surface: Surface) -> Image.Image:
    """Return the alpha channel's minimum over the extreme viewing angles of a curved surface."""
    rgba = to_tensor(silhouette).expand(1, 4, -1, -1)
    extremes_deg = -BEND_JITTER_DEG, BEND_JITTER_DEG
    alphas = [
        warp_onto_surface(rgba, surface, bend_deg)[:, 3:]
        for bend_deg in product(extremes_deg, extremes_deg)
    ]
    return to_image(torch.stack(alphas).amin(0))


def _add_placement(
    background: Background,
    detection: MarkerDetection,
    coverage: Image.Image,
    width_mm: float,
    surface: Surface,
) -> Background:
    """Centre a patch of `width_mm` on the marker. `coverage` is the alpha that must hide it."""
    marker = detection.marker
    clearance = marker.compute_clearance(coverage, width_mm)
    if clearance is None:
        raise UserError(
            f"At a width of {width_mm:g} mm, the artwork cannot cover the {marker.width_mm:g} mm "
            f"marker in {background.name}, so the marker would be visible in every view.\n"
            f"Increase {format_option('size')}, or print a marker for this artwork with "
            "`physpatch calibrate marker --art` and take new photos."
        )
    aspect = coverage.height / coverage.width
    width_ratio = marker.width_mm / width_mm
    corners = scale_quadrilateral(
        detection.corners,
        1 / surface.compute_apparent_width(width_ratio),
        aspect / (width_ratio * marker.aspect),
    )
    cut_width = CUT_MARGIN_FACTOR * width_ratio
    footprint = Footprint(
        corners=corners.tolist(),
        aspect=aspect,
        marker=(cut_width, cut_width * marker.aspect),
        slack=clearance,
    )
    pose = estimate_pose(corners * background.photo.size, aspect, background.photo.size)
    return replace(background, placement=Placement(**dict(pose), footprint=footprint))
