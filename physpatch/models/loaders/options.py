"""The user's options for loading a model, and their precedence over the model's own settings."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from physpatch.errors import UserError, format_option
from physpatch.models.classes import ClassNames
from physpatch.models.preprocessing import (
    DEFAULT_INPUT_SIZE,
    InputLayout,
    Normalization,
    Preprocessing,
    Size,
)
from physpatch.units import NORMALIZATION_PRESETS, NormalizationStatistics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadOptions:
    """The parsed options that a loader needs. None means the model's default.

    Attributes:
        input_size: Overrides the model's input size, as width and height.
        default_input_size: The input size of a model that does not declare one.
        weights: A checkpoint to load into a named architecture.
        statistics: The mean and standard deviation of the normalisation.
        bgr: True if the network takes its channels in BGR order.
        classes: Overrides the model's class names.
        threshold: The confidence above which a detector reports a box.
        nms_iou: The IoU threshold of a detector's NMS.
        runtime_defaults: False for a stored run that was made without the defaults of the model's
            runtime and metadata.
        device: The device for an export's constants, which can be moved only while it is loaded.
    """

    input_size: Size | None = None
    default_input_size: Size | None = None
    weights: Path | None = None
    statistics: NormalizationStatistics | None = None
    bgr: bool = False
    classes: ClassNames | None = None
    threshold: float | None = None
    nms_iou: float | None = None
    runtime_defaults: bool = True
    device: str = "cpu"

    def override_normalization(self, default: Normalization) -> Normalization:
        """Return `default` with the `statistics` and `bgr` of these options applied."""
        mean, std = self.statistics or default.statistics
        return Normalization(mean, std, self.bgr or default.bgr)

    def require_statistics(self, file: Path) -> NormalizationStatistics:
        """Return `statistics`, or raise a `UserError` because `file` does not record any."""
        if self.statistics is None:
            raise UserError(
                f"{file.name} does not record its input normalisation.\n"
                f"Set {format_option('normalize')} to imagenet, none (0 to 1), 0-255, or "
                '"M M M / S S S" (means / standard deviations).'
            )
        return self.statistics

    def resolve_file_normalization(self, file: Path, layout: InputLayout) -> Normalization:
        """Return the normalisation of an exported model whose input has this `layout`."""
        if layout.dtype == torch.uint8 and self.statistics is None:
            # A uint8 input can only be in [0, 255].
            mean, std = NORMALIZATION_PRESETS["0-255"]
        else:
            mean, std = self.require_statistics(file)
        return Normalization(mean, std, self.bgr)

    def resolve_file_preprocessing(self, file: Path, layout: InputLayout) -> Preprocessing:
        """Return the preprocessing of an exported classifier whose input has this `layout`."""
        size = self.input_size or layout.size or self.default_input_size
        if not size:
            size = DEFAULT_INPUT_SIZE
            log.info(
                "%s does not record its input size, so %d is assumed. Set %s to override it.",
                file.name,
                size[0],
                format_option("input_size"),
            )
        return Preprocessing(size, size)
