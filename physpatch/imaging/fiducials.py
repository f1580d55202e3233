"""Drawing and detection of the ArUco and AprilTag fiducials on the chart and the marker."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

FIDUCIAL_CELLS = 8  # Each side has six data cells and two cells of black border.

# These OpenCV dictionaries are the valid values of `family`.
ARUCO = cv2.aruco.DICT_6X6_1000
APRILTAG = cv2.aruco.DICT_APRILTAG_36h10

# These are `(N, 2)` pixel coordinates, with the origin at the top left pixel's outer corner.
Points = NDArray[np.floating[Any]]


def draw_fiducial(fiducial_id: int, cell_px: int = 1, family: int = ARUCO) -> Image.Image:
    """Return a greyscale image of a fiducial, `FIDUCIAL_CELLS * cell_px` pixels wide."""
    dictionary = cv2.aruco.getPredefinedDictionary(family)
    side_px = FIDUCIAL_CELLS * cell_px
    return Image.fromarray(cv2.aruco.generateImageMarker(dictionary, fiducial_id, side_px))


def detect_fiducials(photo: Image.Image, family: int = ARUCO) -> dict[int, Points]:
    """Return the `(4, 2)` corners of each fiducial by id, clockwise from its top left corner."""
    parameters = cv2.aruco.DetectorParameters()
    parameters.cornerRefinementMethod = cv2.aruco.CORNER_REFINE_SUBPIX
    # The edge of the paper is a separate contour, which must not be merged with the fiducial's.
    parameters.minMarkerDistanceRate = 0.03
    # Blur spreads white into black cells, so only the centre of each cell is sampled.
    parameters.perspectiveRemovePixelPerCell = 8
    parameters.perspectiveRemoveIgnoredMarginPerCell = 0.3

    detector = cv2.aruco.ArucoDetector(cv2.aruco.getPredefinedDictionary(family), parameters)
    quadrilaterals, fiducial_ids, _ = detector.detectMarkers(np.asarray(photo.convert("L")))
    if not quadrilaterals:
        return {}
    # OpenCV's origin is the centre of the top left pixel, which is 0.5 px from that of `Points`.
    return {
        int(fiducial_id): corners.reshape(4, 2).astype(np.float64) + 0.5
        for fiducial_id, corners in zip(np.ravel(fiducial_ids), quadrilaterals, strict=True)
    }
