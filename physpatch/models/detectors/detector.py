"""The `Model` for object detectors: exact detections, and differentiable scores from before NMS."""

import copy
import math
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from physpatch.acceleration import accelerate_network, create_frozen_copy
from physpatch.device import (
    get_constant,
    get_fast_dtype,
    get_inference_batch_size,
    run_in_batches,
    use_full_precision,
)
from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.models.base import GradientMode, ModelSpec, NetworkModel
from physpatch.models.bpda import SmoothReLUMode
from physpatch.models.classes import ClassNames
from physpatch.models.detectors.detections import (
    DetectionBatch,
    Detections,
    require_plausible_boxes,
)
from physpatch.models.detectors.preprocessing import LETTERBOX_GRAY_LEVEL, DetectorPreprocessing
from physpatch.models.gradient_check import find_gradient_fault
from physpatch.models.network import (
    build_frozen_network,
    compute_signature,
    create_probe_images,
    is_close,
)
from physpatch.models.outputs import has_opaque_layer
from physpatch.models.preprocessing import Images, group_images
from physpatch.models.surrogate import DEQUANTIZED_GRADIENT_SOURCE

# A network with a dynamic input size is probed at this size, because a full frame takes seconds.
DYNAMIC_PROBE_SIZE = (128, 128)
PROBE_IMAGE_COUNT = 2
# These limit the difference in a class's top confidence between an export and its differentiable
# copy. Log-odds would magnify the error of ONNX Runtime's sigmoid near 0, where no box is reported.
MAX_FLOAT_ERROR = 0.02
MAX_QUANTIZED_ERROR = 0.4
# A box whose coordinates are all below this magnitude is an export's zero padding.
PADDING_TOLERANCE_PX = 1e-3
# On a CPU, a batch with more pixels overflows the cache and is slower than separate calls.
MAX_CPU_BATCH_PIXELS = 2 * 320**2


@dataclass
class _DetectorCache:
    """Lazily built networks and check results, shared by a `Detector` and its prepared copy."""

    name: str
    spec: ModelSpec
    device: torch.device
    has_dynamic_size: bool
    has_validated_boxes: bool = False
    _batch_support: dict[nn.Module, bool] = field(default_factory=dict)

    @cached_property
    def probe_images(self) -> Tensor:
        size = DYNAMIC_PROBE_SIZE if self.has_dynamic_size else self.spec.preprocessing.size
        return create_probe_images(size)[:PROBE_IMAGE_COUNT]

    @cached_property
    def frozen_network(self) -> nn.Module:
        return build_frozen_network(self.name, self.spec, self.device)

    @cached_property
    def exact_network(self) -> nn.Module:
        """The float32 network for predictions."""
        return self._accelerate_network(torch.float32)

    @cached_property
    def precise_network(self) -> nn.Module:
        """The float32 network for gradients, which for an export is its differentiable copy."""
        if self.spec.build_differentiable is None:
            return self.exact_network
        return create_frozen_copy(self.spec.build_differentiable(), self.device)

    @cached_property
    def fast_network(self) -> nn.Module:
        """The network for gradients, in bfloat16 where the device supports it."""
        # An export ends in sigmoids, which bfloat16 would round to 1.
        dtype = torch.float32 if self.spec.build_differentiable else get_fast_dtype(self.device)
        return self.precise_network if dtype == torch.float32 else self._accelerate_network(dtype)

    def supports_batches(self, network: nn.Module) -> bool:
        """Return whether `network` maps a batch as it maps single images. An export may not."""
        if self.spec.build_differentiable is None:
            return True
        if network not in self._batch_support:
            self._batch_support[network] = _probe_batches(
                network, self.probe_images.to(self.device)
            )
        return self._batch_support[network]

    def _accelerate_network(self, dtype: torch.dtype) -> nn.Module:
        network = self.frozen_network
        if has_opaque_layer(network):
            return network
        return accelerate_network(network, self.probe_images[:1].to(self.device), dtype)


class Detector(NetworkModel[list[Detections]]):
    """Maps each image to its `Detections`. The weights are loaded on first use.

    The network of `spec` takes `(B, 3, H, W)` images in [0, 1] and a flag `postprocess`. It returns
    a list of the `(B, N, 4)` boxes as fractions of that input, their `(B, N, classes)` logits and,
    only if `postprocess` is true, the `(K, 6)` detections of each image.
    """

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        assert spec.threshold is not None
        assert isinstance(spec.preprocessing, DetectorPreprocessing)
        self._threshold_logit = math.log(spec.threshold / (1 - spec.threshold))
        self._compute_letterbox = spec.preprocessing.compute_letterbox
        self._gradient_source: str | None = None
        has_dynamic_size = spec.preprocessing.size_function is not None
        self._cache = _DetectorCache(self.name, spec, device, has_dynamic_size)

    @cached_property
    def classes(self) -> ClassNames:
        class_count = self._probe_logits.shape[1]
        names = self.spec.classes
        if names and len(names) != class_count:
            raise UserError(
                f"{self.name} has {class_count} classes but {len(names)} class names.\n"
                f"Set {format_option('classes')} to one name per class, in output order."
            )
        return names or ClassNames.create_coco(class_count)

    @property
    def network(self) -> nn.Module:
        return self._cache.frozen_network

    @property
    def gradient_source(self) -> str | None:
        return self._gradient_source

    @cached_property
    def signature(self) -> list[float]:
        return compute_signature(self._probe_logits)

    @cached_property
    def fingerprint(self) -> str:
        fingerprint = super().fingerprint
        return f"{fingerprint} {self.spec.nms_iou}" if self.spec.nms_iou else fingerprint

    def run_inference(self, images: Images) -> list[Detections]:
        network = self._cache.exact_network
        predictions: list[Detections] = []
        for group in group_images(images):
            batch_size = self._get_batch_size(network, group)
            with use_full_precision():
                batches = run_in_batches(
                    partial(self._run_exact_batch, network, group),
                    len(group),
                    min(batch_size, get_inference_batch_size(self.device)),
                )
            predictions += chain.from_iterable(batches)
        return predictions

    def forward(self, images: Images, gradient_mode: GradientMode = "fast") -> list[Detections]:
        is_precise = gradient_mode == "precise"
        network = self._cache.precise_network if is_precise else self._cache.fast_network
        outputs = []
        for group in group_images(images):
            batches = self._checks.check_gradient(group).split(self._get_batch_size(network, group))
            with SmoothReLUMode() if gradient_mode == "smooth" else nullcontext():
                outputs += [
                    self._run_network(network, batch, postprocess=False) for batch in batches
                ]
        return outputs[0] if len(outputs) == 1 else list(chain.from_iterable(outputs))

    def get_layers(self) -> Iterable[nn.Module]:
        return self._cache.fast_network.modules()

    def validate_outputs(self, images: Images) -> None:
        """Reject a misread box encoding, and an int8 export whose scores are constant.

        Once the check has passed on images that have detections, it is not repeated.
        """
        if self._cache.has_validated_boxes:
            return
        predictions = self.predict(images)
        detected_boxes = [_get_detected_boxes(prediction) for prediction in predictions]
        has_detections = any(len(boxes) for boxes in detected_boxes)
        if has_detections:
            self._validate_boxes(images, detected_boxes)
        else:
            # The candidates have the same encoding as the detections would have.
            self._validate_boxes(images, [prediction.boxes for prediction in predictions])
        self._validate_scores(predictions)
        self._cache.has_validated_boxes = has_detections

    def prepare_gradients(self, images: Images) -> Self:
        """Run the gradient check on the first of `images`, and return a prepared copy."""
        if self._is_prepared:
            return self
        self.validate_outputs(images)
        image = (255 * images[0][None].cpu()).round() / 255
        # The scores are discontinuous wherever a detector's set of proposals changes.
        fault = find_gradient_fault(self._compute_class_logits, image, is_discontinuous=True)
        gradient_source = None
        if self.spec.build_differentiable:
            error = self._measure_conversion_error(image)
            if not error < MAX_QUANTIZED_ERROR:
                fault = f"differs by {error:.2f} in confidence from its PyTorch conversion"
            if self.spec.is_quantized or not error < MAX_FLOAT_ERROR:
                gradient_source = DEQUANTIZED_GRADIENT_SOURCE
        if fault:
            raise UserError(
                f"{self.name} {fault}, so a failed attack would not show robustness.\n"
                "Use a floating-point version of it, without NMS."
            )
        # The probe must run before an ROI forward pass can intercept it.
        self._cache.supports_batches(self._cache.fast_network)
        prepared = copy.copy(self)
        prepared._is_prepared = True
        prepared._gradient_source = gradient_source
        return prepared

    @cached_property
    def _probe_logits(self) -> Tensor:
        """The `(probes, classes)` top logit of each class on the probe images."""
        hint = f"Check {format_option('input_size')}, and that the model takes RGB in [0, 1]."
        with wrap_errors(f"{self.name} failed on a test image", hint), use_full_precision():
            predictions = [
                self._run_network(self.network, image, postprocess=True)[0]
                for image in self._cache.probe_images.split(1)
            ]
        return torch.stack([prediction.logits.amax(0) for prediction in predictions])

    def _get_batch_size(self, network: nn.Module, images: Tensor) -> int:
        """Return how many of the `(B, 3, H, W)` images one call of `network` should take."""
        batch_size = len(images)
        if self.device.type == "cpu":
            height, width = images.shape[2:]
            (canvas_width, canvas_height), _ = self._compute_letterbox((width, height))
            batch_size = min(batch_size, MAX_CPU_BATCH_PIXELS // (canvas_width * canvas_height))
        return batch_size if batch_size > 1 and self._cache.supports_batches(network) else 1

    def _run_exact_batch(
        self, network: nn.Module, images: Tensor, batch: slice
    ) -> list[Detections]:
        return self._run_network(network, images[batch], postprocess=True)

    def _run_network(
        self, network: nn.Module, images: Tensor, *, postprocess: bool
    ) -> list[Detections]:
        """Letterbox `(B, 3, H, W)` images, run `network`, and map its boxes back to the images."""
        height, width = images.shape[2:]
        canvas_size, (left, top) = self._compute_letterbox((width, height))
        padding = (left, canvas_size[0] - width - left, top, canvas_size[1] - height - top)
        canvas = F.pad(images.to(self.device), padding, value=LETTERBOX_GRAY_LEVEL / 255)
        outputs = network(canvas, postprocess)
        boxes, logits, *canvas_detections = (output.to(images.device) for output in outputs)
        geometry = canvas_size * 2, (left, top) * 2, (width, height) * 2
        canvas_scale, offset, image_scale = get_constant(geometry, images.device)

        def remove_letterbox(canvas_boxes: Tensor) -> Tensor:
            return torch.div(canvas_boxes * canvas_scale - offset, image_scale)

        detections = [
            torch.cat([remove_letterbox(rows[:, :4]), rows[:, 4:]], 1) for rows in canvas_detections
        ]
        boxes = remove_letterbox(boxes)
        samples = zip(boxes, self._checks.check_output(logits), strict=True)
        predictions = [
            Detections(
                boxes=image_boxes,
                logits=image_logits,
                threshold=self._threshold_logit,
                detections=detections[index] if postprocess else None,
                has_all_scores=self.spec.has_all_scores,
            )
            for index, (image_boxes, image_logits) in enumerate(samples)
        ]
        return DetectionBatch(predictions, boxes, logits)

    def _validate_boxes(self, images: Images, boxes_per_image: list[Tensor]) -> None:
        """Map each image's boxes to the letterboxed canvas, and check their plausibility."""
        canvas_boxes = []
        canvas_sizes = []
        for image, boxes in zip(images, boxes_per_image, strict=True):
            image_size = (image.shape[2], image.shape[1])
            canvas_size, offset = map(torch.tensor, self._compute_letterbox(image_size))
            boxes_px = boxes.cpu() * torch.tensor(image_size).repeat(2) + offset.repeat(2)
            boxes_px = boxes_px[boxes_px.abs().amax(1) > PADDING_TOLERANCE_PX]
            canvas_boxes.append(boxes_px / canvas_size.repeat(2))
            canvas_sizes.append(canvas_size.expand(len(boxes_px), 2))
        require_plausible_boxes(self.name, torch.cat(canvas_boxes), torch.cat(canvas_sizes))

    def _validate_scores(self, predictions: list[Detections]) -> None:
        image_logits = [prediction.logits.cpu() for prediction in predictions]
        logits = torch.cat([self._probe_logits, *image_logits])
        if self.spec.is_quantized and self.spec.has_all_scores and logits.max() == logits.min():
            raise UserError(
                f"{self.name} gives every box a confidence of {logits.max().sigmoid():.0f}, on "
                "these photos and on test images, so no success rate can be measured.\n"
                "If one int8 scale covers its boxes and scores, quantise it again without its "
                "final Concat."
            )

    def _compute_class_logits(self, images: Tensor) -> Tensor:
        """Return the differentiable `(B, classes)` log-sum-exp of each class's candidate logits."""
        predictions = self.forward(images, "precise")
        return torch.stack([prediction.logits.logsumexp(0) for prediction in predictions])

    def _measure_conversion_error(self, image: Tensor) -> Tensor:
        """Return the largest change in a class's top confidence in the differentiable copy."""
        (expected,) = self.predict(image)
        (actual,) = self.forward(image, "precise")
        change: Tensor = expected.logits.amax(0).sigmoid() - actual.logits.amax(0).sigmoid()
        return change.abs().max()


@torch.no_grad()
@use_full_precision()
def _probe_batches(network: nn.Module, images: Tensor) -> bool:
    """Return whether the candidates of `images` are the same in one call as in separate calls."""
    with suppress(Exception):
        batch_outputs = network(images)
        image_outputs = zip(*map(network, images.split(1)), strict=True)
        return all(map(is_close, batch_outputs, map(torch.cat, image_outputs)))
    return False


def _get_detected_boxes(prediction: Detections) -> Tensor:
    assert prediction.detections is not None
    return prediction.detections[:, :4]
