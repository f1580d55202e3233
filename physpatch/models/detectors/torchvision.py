"""torchvision's R-CNNs, RetinaNet, FCOS and SSD, with forward hooks for their pre-NMS scores."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.ssd import SSD
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from physpatch.device import get_constant
from physpatch.models.detectors.detections import (
    PADDING_LOGIT,
    compute_one_vs_rest_logits,
    stack_detections,
    stack_rows,
)
from physpatch.models.detectors.preprocessing import DetectorPreprocessing
from physpatch.models.preprocessing import Size

# The log-odds of a probability of exactly 0 or 1 would be infinite.
MIN_THRESHOLD = 1e-6
MAX_LOG_PROBABILITY = -1e-7
# The background class is never reported, so its logit is far below any threshold.
BACKGROUND_LOGIT = -20

Predictions = list[dict[str, Tensor]]


def is_detector(network: nn.Module) -> bool:
    """Return whether `network` is one of torchvision's detection models."""
    return isinstance(getattr(network, "transform", None), GeneralizedRCNNTransform)


def get_thresholds(network: Any) -> tuple[float, float]:
    """Return the network's `score_thresh` and `nms_thresh`."""
    postprocessor = _get_postprocessor(network)
    return max(postprocessor.score_thresh, MIN_THRESHOLD), postprocessor.nms_thresh


def infer_preprocessing(network: Any, input_size: Size | None) -> DetectorPreprocessing:
    """Return the resizing of the network's `GeneralizedRCNNTransform`.

    Args:
        network: A torchvision detector.
        input_size: A square size overrides `min_size`, unless the transform has a `fixed_size`.
            Any other size is used as the fixed size.
    """
    transform = network.transform
    if transform.fixed_size or (input_size and input_size[0] != input_size[1]):
        fixed_size = input_size or tuple(transform.fixed_size)
        return DetectorPreprocessing(fixed_size, fixed_size)
    min_size = input_size[0] if input_size else transform.min_size[-1]
    max_size = max(transform.max_size, min_size)
    square_size = (min_size, min_size)
    size_function = partial(_compute_resized_size, min_size, max_size)
    return DetectorPreprocessing(square_size, square_size, size_function=size_function)


class TorchvisionDetector(nn.Module):
    """Adapts a torchvision detector to the network interface of `Detector`.

    `forward` sets attributes of `network`. `Detector` runs only a deep copy, so the user's module
    is not modified.
    """

    def __init__(self, network: Any, threshold: float, nms_iou: float) -> None:
        super().__init__()
        self.network = network
        self.threshold = threshold
        self.nms_iou = nms_iou

    def forward(self, images: Tensor, postprocess: bool = False) -> list[Tensor]:
        height, width = images.shape[2:]
        transform = self.network.transform
        if type(transform) is GeneralizedRCNNTransform:
            transform.__class__ = _BatchedTransform
        # `DetectorPreprocessing` has already resized the images, so a custom transform must not.
        transform.fixed_size = (width, height)
        postprocessor = _get_postprocessor(self.network)
        postprocessor.score_thresh = self.threshold
        postprocessor.nms_thresh = self.nms_iou
        is_two_stage = hasattr(self.network, "roi_heads")
        run_network = self._run_two_stage_network if is_two_stage else self._run_one_stage_network
        boxes, logits, predictions = run_network(images, postprocess)
        scale = get_constant((width, height, width, height), images.device)
        detections = [stack_detections(prediction, scale) for prediction in predictions]
        return [boxes / scale, logits, *detections]

    def _run_two_stage_network(
        self, images: Tensor, postprocess: bool
    ) -> tuple[Tensor, Tensor, Predictions]:
        """Return an R-CNN's proposals in pixels, their log-odds, and any final predictions."""
        heads = self.network.roi_heads
        predictions: Predictions = []
        with (
            _record_call(heads.box_roi_pool) as pooling_call,
            _record_call(heads.box_predictor, exits_early=not postprocess) as predictor_call,
        ):
            predictions = self.network(images)
        _, proposals, *_ = pooling_call.inputs
        logits = _compute_foreground_logits(predictor_call.output[0])
        image_logits = logits.split([len(boxes) for boxes in proposals])
        return stack_rows(proposals), stack_rows(image_logits, PADDING_LOGIT), predictions

    def _run_one_stage_network(
        self, images: Tensor, postprocess: bool
    ) -> tuple[Tensor, Tensor, Predictions]:
        """Return each anchor's decoded box in pixels, its log-odds, and any final predictions."""
        predictions: Predictions = []
        with (
            _record_call(self.network.transform) as transform_call,
            _record_call(self.network.head, exits_early=not postprocess) as head_call,
        ):
            predictions = self.network(images)
        anchors = self._get_anchors(transform_call.output[0], head_call.inputs[0])
        head_outputs = head_call.output
        logits = head_outputs["cls_logits"].float()
        offsets = head_outputs["bbox_regression"].float()
        if "bbox_ctrness" in head_outputs:
            logits = _compute_fcos_logits(logits, head_outputs["bbox_ctrness"].float())
        elif isinstance(self.network, SSD):
            logits = _compute_foreground_logits(logits)
        return _decode_boxes(self.network.box_coder, offsets, anchors), logits, predictions

    @cached_property
    def _anchor_cache(self) -> dict[object, Tensor]:
        return {}

    def _get_anchors(self, image_list: ImageList, features: list[Tensor]) -> Tensor:
        """Return the `(anchors, 4)` xyxy anchors, which all images of one size share."""
        image_size = tuple(image_list.image_sizes[0])
        key = image_size, features[0].dtype
        if key not in self._anchor_cache:
            first_image = ImageList(image_list.tensors[:1], [image_size])
            with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
                (anchors,) = self.network.anchor_generator(first_image, features)
                self._anchor_cache[key] = anchors.float()
        return self._anchor_cache[key]


class _BatchedTransform(GeneralizedRCNNTransform):  # type: ignore[misc]
    """Normalises and pads a batch of resized images, with no loop over them."""

    def forward(self, images: Tensor, targets: None = None) -> tuple[ImageList, None]:
        height, width = images.shape[2:]
        mean, std = (
            get_constant(tuple(map(float, values)), images.device)[:, None, None]
            for values in (self.image_mean, self.image_std)
        )
        padding = (0, -width % self.size_divisible, 0, -height % self.size_divisible)
        padded = F.pad((images - mean) / std, padding).contiguous()
        return ImageList(padded, [(height, width)] * len(images)), targets


class _EarlyExitError(Exception):
    """Aborts a forward pass before its postprocessing."""


@dataclass
class _RecordedCall:
    inputs: Any = None
    output: Any = None


@contextmanager
def _record_call(layer: nn.Module, *, exits_early: bool = False) -> Iterator[_RecordedCall]:
    """Record the positional inputs and the output of the last call of `layer`.

    Args:
        exits_early: Whether to leave the `with` block as soon as `layer` returns.
    """
    call = _RecordedCall()

    def store_call(_layer: nn.Module, inputs: Any, output: Any) -> None:
        call.inputs = inputs
        call.output = output
        if exits_early:
            raise _EarlyExitError

    with layer.register_forward_hook(store_call), suppress(_EarlyExitError):
        yield call


def _decode_boxes(box_coder: Any, offsets: Tensor, anchors: Tensor) -> Tensor:
    """Apply `(B, anchors, 4)` regression `offsets` to `anchors`, and return xyxy boxes."""
    if not hasattr(box_coder, "weights"):  # FCOS's linear coder broadcasts over the batch.
        boxes: Tensor = box_coder.decode(offsets, anchors)
        return boxes
    # `BoxCoder.decode_single` takes one image, and uploads two constants in every call.
    offsets = offsets / get_constant(tuple(box_coder.weights), offsets.device)
    anchor_sizes = anchors[:, 2:] - anchors[:, :2]
    centers = anchors[:, :2] + (0.5 + offsets[..., :2]) * anchor_sizes
    half_sizes = 0.5 * offsets[..., 2:].clamp_max(box_coder.bbox_xform_clip).exp() * anchor_sizes
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


def _get_postprocessor(network: Any) -> Any:
    """Return the module that has `score_thresh` and `nms_thresh`."""
    return getattr(network, "roi_heads", network)


def _compute_resized_size(min_size: int, max_size: int, photo_size: Size) -> Size:
    scale = min(min_size / min(photo_size), max_size / max(photo_size))
    return math.floor(photo_size[0] * scale), math.floor(photo_size[1] * scale)


def _compute_foreground_logits(class_logits: Tensor) -> Tensor:
    """Return the one-vs-rest log-odds of a softmax whose class 0 is the background."""
    background_index = class_logits.new_zeros(1, dtype=torch.long)
    logits = compute_one_vs_rest_logits(class_logits)
    return logits.index_fill(-1, background_index, BACKGROUND_LOGIT)


def _compute_fcos_logits(class_logits: Tensor, centerness_logits: Tensor) -> Tensor:
    """Return the log-odds of FCOS's confidence, the geometric mean of score and centerness."""
    log_confidences = (F.logsigmoid(class_logits) + F.logsigmoid(centerness_logits)) / 2
    log_complements = (-log_confidences.clamp_max(MAX_LOG_PROBABILITY).expm1()).log()
    return log_confidences - log_complements
