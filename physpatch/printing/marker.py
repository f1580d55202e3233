"""The fiducial marker that indicates where the centre of a sticker will be.

Its ID encodes its own size and the sticker's width. Markers printed by earlier releases must stay
readable, so this encoding must never change.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageDraw

from physpatch.errors import UserError, format_option
from physpatch.imaging.fiducials import APRILTAG, ARUCO, FIDUCIAL_CELLS, draw_fiducial
from physpatch.printing.sheet import MIN_OPAQUE_ALPHA

# An AprilTag ID is `MAX_STICKER_WIDTH_MM * WIDTH_RATIOS.index(width_ratio) + sticker_width_mm - 1`.
MAX_STICKER_WIDTH_MM = 250
WIDTH_RATIOS = (0.4, 0.32, 0.25, 0.2, 0.16, 0.13, 0.1)
# Earlier releases printed ArUco markers as wide as the sticker. Their IDs start at this offset,
# and encode an aspect ratio instead of a width ratio.
FIRST_FULL_WIDTH_ID = 250
FULL_WIDTH_ASPECTS = (1, 1 / 2, 1 / 4)

CODE_FRACTION = 0.8  # The rest of the marker's height is the white quiet zone that detection needs.
CODE_CELL_PX = 100
CUT_MARGIN_FACTOR = 1.12  # Cutting with scissors leaves some paper around a marker.
EXACT_CUT_FACTOR = 0.99  # This is below 1 to tolerate the rounding of the sticker's outline.
TARGET_CLEARANCE = 0.08  # The unit is the sticker's width.
DISTANCE_MAP_WIDTH_PX = 400


@dataclass(frozen=True)
class Marker:
    """A marker for a sticker that is `sticker_width_mm` wide.

    Attributes:
        width_ratio: The marker's width over the sticker's width.
        aspect: The marker's height over its width.
    """

    sticker_width_mm: int
    width_ratio: float = WIDTH_RATIOS[0]
    aspect: float = 1

    @classmethod
    def from_sticker(cls, width_mm: float, alpha_image: Image.Image | None) -> "Marker":
        """Return the largest marker that a sticker occludes with `TARGET_CLEARANCE`.

        If no marker has that clearance, the result is the one with the most.

        Args:
            alpha_image: The sticker's alpha channel, or None to select the largest marker.
        """
        if round(width_mm) > MAX_STICKER_WIDTH_MM:
            raise UserError(
                f"{format_option('size', f'{width_mm:g}mm')} is too large for a marker.\n"
                f"Use at most {MAX_STICKER_WIDTH_MM}mm."
            )
        markers = [cls(round(width_mm), width_ratio) for width_ratio in WIDTH_RATIOS]
        if alpha_image is None:
            return markers[0]
        clearances = {marker: marker.compute_clearance(alpha_image, width_mm) for marker in markers}
        best_marker = max(
            markers, key=lambda marker: min(clearances[marker] or 0, TARGET_CLEARANCE)
        )
        if not clearances[best_marker]:
            raise UserError(
                f"The opaque region at the centre of {format_option('art')} is too thin to cover "
                "any marker.\nPhotograph the object without a marker, and pass "
                f"{format_option('scale')} and {format_option('region')} to optimize."
            )
        return best_marker

    @classmethod
    def from_code(cls, family: int, code_id: int) -> "Marker | None":
        """Decode a detected fiducial, or return None if its ID belongs to no marker."""
        if family == ARUCO:
            if code_id < FIRST_FULL_WIDTH_ID:
                return None
            aspect_index, width_index = divmod(code_id - FIRST_FULL_WIDTH_ID, MAX_STICKER_WIDTH_MM)
            return cls(width_index + 1, width_ratio=1, aspect=FULL_WIDTH_ASPECTS[aspect_index])
        ratio_index, width_index = divmod(code_id, MAX_STICKER_WIDTH_MM)
        if ratio_index >= len(WIDTH_RATIOS):
            return None
        return cls(width_index + 1, WIDTH_RATIOS[ratio_index])

    @property
    def width_mm(self) -> float:
        return round(self.sticker_width_mm * self.width_ratio, 2)

    def compute_clearance(self, alpha_image: Image.Image, sticker_width_mm: float) -> float | None:
        """Return how far a centred sticker can move and still occlude this marker.

        Returns:
            The distance in sticker widths, allowing for `CUT_MARGIN_FACTOR`, or None if the
            sticker does not occlude even an exactly cut marker.
        """
        height_px = max(round(DISTANCE_MAP_WIDTH_PX * alpha_image.height / alpha_image.width), 1)
        alpha = np.asarray(alpha_image.resize((DISTANCE_MAP_WIDTH_PX, height_px)))
        opaque_mask = np.pad(alpha >= MIN_OPAQUE_ALPHA, 1).astype(np.uint8)
        edge_distances = cv2.distanceTransform(opaque_mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        edge_distances = edge_distances / DISTANCE_MAP_WIDTH_PX
        y, x = np.indices(edge_distances.shape) / DISTANCE_MAP_WIDTH_PX
        marker_half_width = self.width_mm / sticker_width_mm / 2

        def compute_min_edge_distance(size_factor: float) -> float:
            half_width = size_factor * marker_half_width
            is_within_width = abs(x - x.mean()) <= half_width
            is_within_height = abs(y - y.mean()) <= half_width * self.aspect
            return float(edge_distances[is_within_width & is_within_height].min())

        if not compute_min_edge_distance(EXACT_CUT_FACTOR):
            return None
        return compute_min_edge_distance(CUT_MARGIN_FACTOR)

    def render_image(self) -> Image.Image:
        """Return the AprilTag with its quiet zone, and a label on the bottom edge."""
        side_px = round(FIDUCIAL_CELLS * CODE_CELL_PX / CODE_FRACTION)
        image = Image.new("RGB", (side_px, side_px), "white")
        ratio_index = WIDTH_RATIOS.index(self.width_ratio)
        code_id = MAX_STICKER_WIDTH_MM * ratio_index + self.sticker_width_mm - 1
        code_image = draw_fiducial(code_id, CODE_CELL_PX, APRILTAG)
        border_px = (side_px - code_image.width) // 2
        image.paste(code_image, (border_px, border_px))
        # The label is light grey, so that the quiet zone still binarises to white.
        label_position = (side_px / 2, side_px - 8)
        ImageDraw.Draw(image).text(
            label_position, "this edge down", "silver", anchor="md", font_size=70
        )
        return image
