"""The `ModelSpec` of an ONNX classifier or detector.

This module can be imported without the `onnx` extra, unlike the rest of its package.
"""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.models.base import ModelSpec
from physpatch.models.detectors.exports import (
    ExportedDetector,
    ExportLayout,
    OutputSample,
    RuntimeSettings,
)
from physpatch.models.detectors.preprocessing import DetectorPreprocessing
from physpatch.models.detectors.registry import identify_layout
from physpatch.models.detectors.yolo import ULTRALYTICS_DEFAULTS
from physpatch.models.loaders.options import LoadOptions
from physpatch.models.network import create_probe_images
from physpatch.models.preprocessing import InputAdapter, Normalization, Size, split_padded_batches
from physpatch.schemas.migrations import resolve_ultralytics_nms_iou
from physpatch.units import NORMALIZATION_PRESETS

if TYPE_CHECKING:
    from physpatch.models.loaders.onnx.file import OnnxFile

REQUIRED_PACKAGES = ("onnxruntime", "onnx2pytorch")
DEFAULT_DETECTOR_SIZE = (640, 640)
# A detector's output has at least four box columns and one score column.
MIN_COLUMN_COUNT = 5


def is_onnx_path(name: str) -> bool:
    """Return whether `name` has the suffix `.onnx`, in any letter case."""
    return name.lower().endswith(".onnx")


def resolve_spec(name: str, options: LoadOptions) -> ModelSpec | None:
    """Return the spec of an ONNX file, or None if `name` is not one."""
    if not (is_onnx_path(name) and Path(name).is_file()):
        return None
    if not all(map(find_spec, REQUIRED_PACKAGES)):
        raise UserError(
            f"Loading {Path(name).name} requires {' and '.join(REQUIRED_PACKAGES)}.\n"
            'In the physpatch checkout, run: pip install ".[onnx]"'
        )
    from physpatch.models.loaders.onnx.file import open_onnx_file

    onnx_file = open_onnx_file(Path(name))
    if len(onnx_file.output_shape) == 3:
        detector_spec = _resolve_detector_spec(name, onnx_file, options)
        if detector_spec is not None:
            return detector_spec
    return _build_classifier_spec(name, onnx_file, options)


def _build_classifier_spec(name: str, onnx_file: "OnnxFile", options: LoadOptions) -> ModelSpec:
    file = onnx_file.path
    layout = onnx_file.input_layout
    metadata = onnx_file.metadata
    class_dims = [dim for dim in onnx_file.output_shape[1:] if isinstance(dim, int) and dim > 1]
    if len(class_dims) > 1:
        raise UserError(
            f"{file.name} has output shape {onnx_file.output_shape}, which is neither class "
            "scores nor a table of boxes.\n"
            "Export a detector with its heads decoded and concatenated."
        )
    classes = None
    if options.runtime_defaults:
        name_count = len(metadata.classes) if metadata.classes else 0
        # `class_dims` is empty if the output's class axis is dynamic or has a single logit.
        if name_count > 1 and class_dims in ([], [name_count]):
            classes = metadata.classes
        if metadata.input_size:
            options = replace(options, default_input_size=metadata.input_size)
    is_ultralytics_classifier = metadata.task == "classify"
    if is_ultralytics_classifier and layout.dtype.is_floating_point and not options.statistics:
        options = replace(options, statistics=NORMALIZATION_PRESETS["none"])
    normalization = options.resolve_file_normalization(file, layout)

    def build_network() -> nn.Module:
        return InputAdapter(onnx_file.build_session_module(), normalization, layout)

    def build_differentiable() -> nn.Module:
        hint = f"Set {format_option('surrogate')} to a differentiable model."
        with wrap_errors(f"Cannot compute gradients through {file.name}", hint):
            network = onnx_file.convert_to_torch(onnx_file.output_name)
        float_layout = replace(layout.with_dynamic_batch(), dtype=torch.float32)
        return InputAdapter(network, normalization, float_layout)

    return ModelSpec(
        name=name,
        kind="file",
        preprocessing=options.resolve_file_preprocessing(file, layout),
        classes=classes,
        build_network=build_network,
        statistics=normalization.statistics,
        weights_file=file,
        build_differentiable=build_differentiable,
        is_quantized=onnx_file.is_quantized,
    )


def _resolve_detector_spec(
    name: str, onnx_file: "OnnxFile", options: LoadOptions
) -> ModelSpec | None:
    """Identify the detector's layout. Return None if its 3-D output is not a table of boxes."""
    file = onnx_file.path
    if onnx_file.metadata.task == "obb":
        raise UserError(
            f"{file.name} outputs rotated boxes (task 'obb'), which are not supported.\n"
            "Use a detection, segmentation or pose export."
        )
    size = _resolve_detector_size(onnx_file, options)
    session_module = onnx_file.build_session_module(include_candidates=True)
    sample = _sample_output(onnx_file, session_module, size, options)
    if min(sample.output.shape) < MIN_COLUMN_COUNT and sample.candidates is None:
        return None
    layout = identify_layout(sample)
    if not layout.decodes_candidates:
        session_module = onnx_file.build_session_module()
    settings = _resolve_runtime_settings(layout, onnx_file, options)
    normalization = Normalization(*settings.statistics, settings.bgr)

    def build_network() -> nn.Module:
        dtype = onnx_file.input_layout.dtype
        network = _adapt_detector_input(session_module, onnx_file, normalization, dtype)
        return ExportedDetector(network, layout, settings)

    def build_differentiable() -> nn.Module:
        output_name = onnx_file.output_name
        if layout.decodes_candidates and onnx_file.candidates_name:
            output_name = onnx_file.candidates_name
        hint = "Export it in float32, with standard ONNX operators and without NMS."
        with wrap_errors(f"Cannot compute gradients through {file.name}", hint):
            converted_graph = onnx_file.convert_to_torch(output_name)
        network = _adapt_detector_input(converted_graph, onnx_file, normalization, torch.float32)
        return ExportedDetector(network, layout, settings)

    return ModelSpec(
        name=name,
        kind="file",
        preprocessing=_build_letterbox_preprocessing(onnx_file, size, settings, options),
        classes=onnx_file.metadata.classes,
        build_network=build_network,
        statistics=options.statistics,
        weights_file=file,
        build_differentiable=build_differentiable,
        task="detect",
        threshold=settings.threshold,
        nms_iou=settings.nms_iou,
        has_all_scores=layout.has_all_scores,
        is_quantized=onnx_file.is_quantized,
    )


def _resolve_detector_size(onnx_file: "OnnxFile", options: LoadOptions) -> Size:
    metadata_size = onnx_file.metadata.input_size if options.runtime_defaults else None
    graph_size = onnx_file.input_layout.size
    return options.input_size or graph_size or metadata_size or DEFAULT_DETECTOR_SIZE


def _build_letterbox_preprocessing(
    onnx_file: "OnnxFile", size: Size, settings: RuntimeSettings, options: LoadOptions
) -> DetectorPreprocessing:
    metadata = onnx_file.metadata
    # Ultralytics pads the input of a dynamic export only to a multiple of its stride.
    pads_to_stride = options.runtime_defaults and metadata.task and not onnx_file.input_layout.size
    return DetectorPreprocessing(
        size,
        size,
        mode="pad",
        rounding=settings.size_rounding,
        centers_image=settings.centers_image,
        stride=metadata.stride if pads_to_stride else None,
    )


def _sample_output(
    onnx_file: "OnnxFile", session_module: nn.Module, size: Size, options: LoadOptions
) -> OutputSample:
    """Run the detector on one probe image of this `size`."""
    model_name = onnx_file.path.name
    metadata = onnx_file.metadata
    dtype = onnx_file.input_layout.dtype
    default_statistics = NORMALIZATION_PRESETS["none" if dtype.is_floating_point else "0-255"]
    normalization = Normalization(*(options.statistics or default_statistics))
    network = _adapt_detector_input(session_module, onnx_file, normalization, dtype)
    hint = f"Check {format_option('input_size')}."
    with wrap_errors(f"{model_name} failed on a {size[1]}x{size[0]} input", hint):
        output, *extra_outputs = (batch[0] for batch in network(create_probe_images(size)[:1]))
    classes = options.classes or metadata.classes
    has_extra_columns = metadata.task in ("segment", "pose")
    return OutputSample(
        model_name=model_name,
        output=output,
        input_size=size,
        class_count=len(classes) if classes else None,
        max_score_count=len(metadata.classes) if metadata.classes and has_extra_columns else None,
        candidates=next((table for table in extra_outputs if table.ndim == 2), None),
    )


def _resolve_runtime_settings(
    layout: ExportLayout, onnx_file: "OnnxFile", options: LoadOptions
) -> RuntimeSettings:
    """Return the layout's defaults, overridden by `options`."""
    defaults = layout.defaults
    if defaults == ULTRALYTICS_DEFAULTS:
        default_nms_iou = resolve_ultralytics_nms_iou(defaults.nms_iou, options.runtime_defaults)
        defaults = replace(defaults, nms_iou=default_nms_iou)
    if not onnx_file.input_layout.dtype.is_floating_point:
        defaults = replace(defaults, statistics=NORMALIZATION_PRESETS["0-255"])
    statistics = options.statistics or defaults.statistics
    # Different statistics imply a different pipeline, whose channel order is `options.bgr` alone.
    uses_default_bgr = defaults.bgr and statistics == defaults.statistics
    has_nms = defaults.nms_iou is not None
    return replace(
        defaults,
        threshold=options.threshold or defaults.threshold,
        nms_iou=(options.nms_iou or defaults.nms_iou) if has_nms else None,
        statistics=statistics,
        bgr=options.bgr or uses_default_bgr,
    )


def _adapt_detector_input(
    network: nn.Module, onnx_file: "OnnxFile", normalization: Normalization, dtype: torch.dtype
) -> nn.Module:
    """Wrap `network` so that it maps RGB images in [0, 1] to a list of float32 outputs."""
    layout = onnx_file.input_layout
    list_network = _OutputListModule(network, layout.with_dynamic_batch().batch_size)
    return InputAdapter(list_network, normalization, replace(layout, batch_size=None, dtype=dtype))


class _OutputListModule(nn.Module):
    """Returns a list of float32 outputs, and pads each call to any fixed `batch_size`."""

    def __init__(self, network: nn.Module, batch_size: int | None) -> None:
        super().__init__()
        self.network = network
        self.batch_size = batch_size

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.batch_size is None:
            return self._run_network(images)
        batch_outputs = map(self._run_network, split_padded_batches(images, self.batch_size))
        return [torch.cat(outputs)[: len(images)] for outputs in zip(*batch_outputs, strict=True)]

    def _run_network(self, images: Tensor) -> list[Tensor]:
        outputs = self.network(images)
        return [output.float() for output in (outputs if isinstance(outputs, list) else [outputs])]
