"""transformers' DETR-style detectors, with their image processor's resizing and postprocessing."""

from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_convert

from physpatch.imaging.conversion import to_image, to_tensor
from physpatch.models.detectors.detections import compute_one_vs_rest_logits, stack_detections
from physpatch.models.detectors.preprocessing import DetectorPreprocessing
from physpatch.models.network import create_probe_images
from physpatch.models.preprocessing import Normalization, Size
from physpatch.models.processors import PROBE_SIZE, measure_normalization

SQUARE_PROBE_SIZE = (64, 64)
# This limits the difference between the image processor and `DetectorPreprocessing`.
MAX_PIXEL_ERROR = 4 / 255
DETR_MASK_KEYWORDS = {"model.encoder": "attention_mask", "model.decoder": "encoder_attention_mask"}


class DetrDetector(nn.Module):
    """Adapts a transformers detector to the network interface of `Detector`.

    Args:
        network: A transformers model for object detection.
        processor: Its image processor, which postprocesses the output.
        normalization: Applied to the image, which is RGB in [0, 1].
        threshold: The confidence above which a box is reported.
        padded_size: The size to which the normalised image is zero-padded, if any.
    """

    def __init__(
        self,
        network: Any,
        processor: Any,
        normalization: Normalization,
        threshold: float,
        padded_size: Size | None,
    ) -> None:
        super().__init__()
        self.network = network
        self.normalization = normalization
        self.processor = processor
        self.threshold = threshold
        self.padded_size = padded_size

    def forward(self, images: Tensor, postprocess: bool = False) -> list[Tensor]:
        with ExitStack() as hooks:
            if self.padded_size is None and self.network.config.model_type == "detr":
                # Without padding the masks are all true, which DETR reads the device to find out.
                for name, keyword in DETR_MASK_KEYWORDS.items():
                    layer = self.network.get_submodule(name)
                    hook = partial(_omit_keyword, keyword)
                    hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            output = self.network(**self._build_inputs(self.normalization(images)))
        logits = output.logits
        class_count = self.network.config.num_labels
        # An extra column is a softmax's "no object" class. Without it, each class has a sigmoid.
        if logits.shape[2] > class_count:
            logits = compute_one_vs_rest_logits(logits)[..., :class_count]
        boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy")
        if not postprocess:
            return [boxes, logits]
        # A target size of 1 x 1 keeps the boxes as fractions of the image.
        predictions = self.processor.post_process_object_detection(
            output, self.threshold, [(1, 1)] * len(images)
        )
        return [boxes, logits, *map(stack_detections, predictions)]

    def _build_inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        """Pad as the processor does. `pixel_mask` keeps boxes relative to the unpadded image."""
        if self.padded_size is None:
            return {"pixel_values": pixels}
        padded_width, padded_height = self.padded_size
        height, width = pixels.shape[2:]
        padding = (0, max(padded_width - width, 0), 0, max(padded_height - height, 0))
        inputs = {"pixel_values": F.pad(pixels, padding)}
        if "pixel_mask" in self.processor.model_input_names:
            inputs["pixel_mask"] = F.pad(torch.ones_like(pixels[:, 0], dtype=torch.long), padding)
        return inputs


def _omit_keyword(
    keyword: str, _layer: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    return args, {name: value for name, value in kwargs.items() if name != keyword}


def infer_preprocessing(
    processor: Any, input_size: Size | None
) -> tuple[DetectorPreprocessing, Normalization] | None:
    """Measure the preprocessing of a detector's image processor.

    Args:
        processor: A transformers image processor.
        input_size: Overrides the processor's `size`. A square one sets its `shortest_edge`.

    Returns:
        None if the processor does more than resize, normalise and pad.
    """
    size_config, padded_size = _resolve_processor_sizes(processor, input_size)
    processor_options = {"do_pad": False} if padded_size else {}

    def process_image(image: Image.Image) -> Tensor:
        batch = processor(image, size=size_config, return_tensors="pt", **processor_options)
        pixels: Tensor = batch.pixel_values[0]
        return pixels

    @cache
    def measure_input_size(photo_size: Size) -> Size:
        _, height, width = process_image(Image.new("RGB", photo_size)).shape
        return width, height

    square_size = measure_input_size(SQUARE_PROBE_SIZE)
    preprocessing = DetectorPreprocessing(
        square_size,
        square_size,
        resample=Image.Resampling(processor.resample),
        antialias=True,
        size_function=None if "height" in size_config else measure_input_size,
        padded_size=padded_size,
    )
    normalization = measure_normalization(process_image)

    probe_image = to_image(create_probe_images(PROBE_SIZE)[0])
    expected = process_image(probe_image) * normalization.std + normalization.mean
    actual = to_tensor(preprocessing.transform_image(probe_image))[0]
    if actual.shape != expected.shape or not torch.allclose(actual, expected, atol=MAX_PIXEL_ERROR):
        return None
    return preprocessing, normalization


def _resolve_processor_sizes(
    processor: Any, input_size: Size | None
) -> tuple[dict[str, int], Size | None]:
    """Return the processor's `size` dictionary and its padded size, with `input_size` applied."""
    size_config = {key: value for key, value in dict(processor.size).items() if value}
    padded_size = None
    if getattr(processor, "do_pad", None) and getattr(processor, "pad_size", None):
        padded_size = (processor.pad_size["width"], processor.pad_size["height"])
    if input_size is None:
        return size_config, padded_size
    width, height = input_size
    if "max_height" in size_config:
        return {"max_width": width, "max_height": height}, input_size if padded_size else None
    if width == height and "shortest_edge" in size_config:
        longest_edge = max(size_config.get("longest_edge", 0), width)
        return {"shortest_edge": width, "longest_edge": longest_edge}, padded_size
    return {"width": width, "height": height}, padded_size
