"""The object's bounding box in each photo: from annotations, detections or integrated gradients."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor

from physpatch.config import Region
from physpatch.eot.backgrounds import Background
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import Objective
from physpatch.objectives.registry import create_objective
from physpatch.optim import compute_gradient
from physpatch.progress import track_progress
from physpatch.schemas.records import ClassLabel, Detection

WHOLE_PHOTO: Region = 0, 0, 1, 1

# Integrated gradients are evaluated at these fractions of the path from the baseline to the photo.
PATH_FRACTIONS = 0.15, 0.4, 0.8
BASELINE_SIDE_PX = 4  # The baseline is the photo, average-pooled to this resolution.
# The Gaussian sigmas for the absolute and the signed attributions are fractions of the short side.
MAGNITUDE_SIGMA = 0.036
EVIDENCE_SIGMA = 0.054
MIN_MAGNITUDE_SIGMA_PX = 2
# A map whose `PEAK_QUANTILE` is at most `MIN_PEAK_RATIO` times its median is too flat to localise.
PEAK_QUANTILE = 0.95
MIN_PEAK_RATIO = 1.5
TAIL_FRACTION = 0.04  # This fraction of the saliency is excluded on each side of the box.


def assign_annotated_box(
    background: Background, label: ClassLabel, region: Region | None
) -> Background:
    """Return `background` with one of its annotations as its `box`, if it has any.

    Annotations of class `label` have priority. They are sorted by area, which breaks ties.
    """
    if not background.annotations:
        return background
    label_keys = str(label.index), label.name.casefold()
    annotations = [
        annotation
        for annotation in background.annotations
        if str(annotation.category).casefold() in label_keys
    ]
    boxes = [annotation.box for annotation in annotations or background.annotations]
    return replace(background, box=select_box(boxes, background, region), box_source="given")


def find_matching_boxes(
    detections: Sequence[Detection], label: ClassLabel, object_box: Region | None
) -> list[Region]:
    """Return the boxes of class `label` that intersect `object_box`, or all if that is None."""
    return [
        detection.box
        for detection in detections
        if detection.index == label.index
        and (object_box is None or _has_intersection(detection.box, object_box))
    ]


def select_box(boxes: Sequence[Region], background: Background, region: Region | None) -> Region:
    """Return the first of the boxes nearest to the marker or `region`, clipped to the photo."""
    box = boxes[0]
    if background.placement:
        box = _find_nearest_box(boxes, *background.placement.centre)
    elif region:
        box = _find_nearest_box(boxes, (region[0] + region[2]) / 2, (region[1] + region[3]) / 2)
    left, top, right, bottom = (round(min(max(edge, 0), 1), 4) for edge in box)
    return left, top, right, bottom


def find_missing_boxes(backgrounds: Sequence[Background], model: Ensemble) -> list[int]:
    """Return the indices of a classifier's unpatched photos that have no box."""
    if model.task == "detect":
        return []
    return [
        index
        for index, background in enumerate(backgrounds)
        if not (background.box or background.fingerprint)
    ]


def estimate_missing_boxes(
    backgrounds: Sequence[Background], model: Ensemble, objective: Objective[Any]
) -> list[Background]:
    """Return `backgrounds` with an estimated box for each index of `find_missing_boxes`.

    Args:
        model: The result of `prepare_gradients`.
    """
    backgrounds = list(backgrounds)
    for index in track_progress(find_missing_boxes(backgrounds, model), "Locating the object"):
        background = backgrounds[index]
        photo = background.inpainted_photo or background.photo
        box = estimate_object_box(photo, model, int(objective.label))
        backgrounds[index] = replace(background, box=box, box_source="estimated")
    return backgrounds


def estimate_object_box(photo: Image.Image, model: Ensemble, label: int) -> Region:
    """Return the box that contains the attribution for `label`, in fractions of `photo`.

    The attribution is by integrated gradients through the first member of `model`. If it is
    spread uniformly, the result is `WHOLE_PHOTO`.
    """
    preprocessing = model.preprocessing
    image = preprocessing.preprocess_photos([photo])
    saliency = _compute_saliency(_compute_attributions(image, model, label))
    if not saliency.any():
        return WHOLE_PHOTO
    left, right = _find_central_range(saliency.sum(0))
    top, bottom = _find_central_range(saliency.sum(1))
    resized_size, crop_origin = preprocessing.compute_resize_geometry(photo.size)
    corners = (np.array([[left, top], [right, bottom]]) + crop_origin) / resized_size
    left, top, right, bottom = corners.clip(0, 1).round(3).flatten().tolist()
    return left, top, right, bottom


def _compute_attributions(image: Tensor, model: Ensemble, label: int) -> NDArray[np.float32]:
    """Return `(len(PATH_FRACTIONS), H, W)` gradient-times-input maps for a `(1, 3, H, W)` image."""
    objective = create_objective(model, label)
    member = model.members[0]

    def compute_label_logit(images: Tensor) -> Tensor:
        return objective.compute_paper_loss(member.forward(images, "smooth")).sum()

    baseline = F.adaptive_avg_pool2d(image, BASELINE_SIDE_PX)
    baseline = F.interpolate(baseline, image.shape[2:], mode="bilinear")
    path = torch.cat([baseline.lerp(image, fraction) for fraction in PATH_FRACTIONS])
    gradients = F.normalize(compute_gradient(compute_label_logit, path).flatten(1)).view_as(path)
    return (gradients * (image - baseline)).sum(1).numpy()


def _compute_saliency(attributions: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return an `(H, W)` map that is positive where attributions are both large and positive."""
    side_px = min(attributions.shape[1:])
    magnitude_sigma_px = max(MAGNITUDE_SIGMA * side_px, MIN_MAGNITUDE_SIGMA_PX)
    magnitude = gaussian_filter(np.abs(attributions).mean(0), magnitude_sigma_px)
    if np.quantile(magnitude, PEAK_QUANTILE) <= MIN_PEAK_RATIO * np.median(magnitude):
        return np.zeros(attributions.shape[1:], np.float32)
    evidence = gaussian_filter(attributions.mean(0), EVIDENCE_SIGMA * side_px).clip(0)
    product = magnitude * evidence
    return np.asarray((product - np.median(product)).clip(0), np.float32)


def _find_central_range(weights: NDArray[np.float32]) -> tuple[int, int]:
    """Return the half-open index range that excludes `TAIL_FRACTION` of `weights` on each side."""
    cumulative = weights.cumsum() / weights.sum()
    start, last = np.searchsorted(cumulative, [TAIL_FRACTION, 1 - TAIL_FRACTION]).tolist()
    return start, last + 1


def _find_nearest_box(boxes: Sequence[Region], x: float, y: float) -> Region:
    def compute_distance(box: Region) -> float:
        left, top, right, bottom = box
        return math.hypot(max(left - x, 0, x - right), max(top - y, 0, y - bottom))

    return min(boxes, key=compute_distance)


def _has_intersection(box: Region, other: Region) -> bool:
    left, top, right, bottom = box
    return left < other[2] and other[0] < right and top < other[3] and other[1] < bottom
