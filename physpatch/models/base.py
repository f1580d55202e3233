"""The interface that every classifier, detector and model wrapper implements."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from physpatch.io.files import compute_file_digest
from physpatch.io.fingerprints import compute_fingerprint
from physpatch.models.checks import DeferredChecks
from physpatch.models.classes import ClassNames
from physpatch.models.preprocessing import Images, Preprocessing, describe_normalization
from physpatch.units import NormalizationStatistics

OutputT = TypeVar("OutputT")
ModelKind = Literal["hub", "folder", "file", "weights", "code"]
GradientMode = Literal["fast", "smooth", "precise"]
# One batch for all members of an ensemble, or one batch for each distinct preprocessing.
ModelInputs = Tensor | Mapping[Preprocessing, Images]

CHECK_PHOTO_COUNT = 8  # This many photos suffice to validate a model and its preprocessing.


@dataclass(frozen=True)
class ModelSpec:
    """What is known about a model before its weights load, so that invalid input fails early.

    Attributes:
        classes: None if the class count is unknown until the network runs.
        build_network: Loads the network, whose input is RGB in [0, 1].
        statistics: The normalisation's mean and std, if they may be incorrect.
        weights_file: The file that contains the weights, if the user named one.
        has_user_weights: Whether that is the file of the `weights` option, and not an export.
        build_differentiable: Loads a differentiable copy, if the network has no gradients.
        task: "classify" or "detect".
        threshold: The minimum confidence of a detection.
        nms_iou: The IoU threshold of non-maximum suppression, if it is configurable.
        has_all_scores: False if a detector outputs scores only for the classes that it reports.
        is_quantized: Whether the graph contains quantisation operators.
        bgr_requested: Whether the user passed `bgr`, which may be incorrect.
    """

    name: str
    kind: ModelKind
    preprocessing: Preprocessing
    classes: ClassNames | None
    build_network: Callable[[], nn.Module]
    statistics: NormalizationStatistics | None = None
    weights_file: Path | None = None
    has_user_weights: bool = False
    build_differentiable: Callable[[], nn.Module] | None = None
    task: str = "classify"
    threshold: float | None = None
    nms_iou: float | None = None
    has_all_scores: bool = True
    is_quantized: bool = False
    bgr_requested: bool = False

    @property
    def short_name(self) -> str:
        """The display name, without parent directories."""
        name = Path(self.name).resolve().name if self.kind in ("folder", "file") else self.name
        if self.weights_file and self.has_user_weights:
            return f"{name} ({self.weights_file.name})"
        return name


class Model(ABC, Generic[OutputT]):
    """Maps RGB images in [0, 1] to a task-specific output, which `physpatch.objectives` decodes.

    The images may be on any device, and the output is on the same one.

    Attributes:
        task: "classify", "multi-label" or "detect".
    """

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.name = spec.short_name
        self.preprocessing = spec.preprocessing
        self.task = spec.task
        self._is_prepared = False

    @property
    @abstractmethod
    def classes(self) -> ClassNames: ...

    @property
    @abstractmethod
    def network(self) -> nn.Module:
        """The frozen module that `predict` evaluates. Prepared copies share it."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """The name, and a hash of the preprocessing, class names, weights and user code."""

    @property
    @abstractmethod
    def checksum(self) -> str:
        """The SHA-256 of the model's file, or of its weights if it has no file."""

    @property
    @abstractmethod
    def signature(self) -> list[float]:
        """A random projection of the outputs for fixed probe images."""

    @property
    def gradient_source(self) -> str | None:
        """The gradient approximation, if any, which makes success rates lower bounds."""
        return None

    @property
    def surrogates(self) -> "list[Model[Any]]":
        """The models that the `surrogate` option loaded."""
        return []

    @property
    def is_prepared(self) -> bool:
        """Whether this model was returned by `prepare_gradients`."""
        return self._is_prepared

    @torch.no_grad()
    def predict(self, images: Images) -> OutputT:
        """Return the exact output, without gradients. All reported results use this method."""
        output = self.run_inference(images)
        self.require_finite_passes()
        return output

    @abstractmethod
    def run_inference(self, images: Images) -> OutputT:
        """Return the output of `predict`, without reading the deferred checks."""

    @abstractmethod
    def require_finite_passes(self) -> None:
        """Raise `UserError` if an output or a gradient since the last call had NaN or infinity.

        On the CPU, the pass itself raises. Elsewhere the check is deferred to this method, so that
        `forward` and its backward pass do not read the device.
        """

    @abstractmethod
    def forward(self, images: Images, gradient_mode: GradientMode = "fast") -> OutputT:
        """Return a differentiable output.

        Args:
            gradient_mode: "precise" uses float32. "fast" may use bfloat16. "smooth" is "fast" with
                smoothed ReLU derivatives.
        """

    @abstractmethod
    def get_layers(self) -> Iterable[nn.Module]:
        """Return the modules that `forward` runs, on which an `RoiForward` registers hooks."""

    @abstractmethod
    def validate_outputs(self, images: Images) -> None:
        """Raise `UserError` if the output for `images` is constant or is decoded incorrectly."""

    @abstractmethod
    def prepare_gradients(self, images: Images) -> Self:
        """Run the gradient check on `images`, and return a copy that is configured for attacks.

        The copy shares the built networks, and this model is not modified. A model that is already
        prepared returns itself.

        Raises:
            UserError: If the gradient is missing or incorrect.
        """

    def describe_preprocessing(self) -> str:
        """Return the complete preprocessing as one line, for logs and reports."""
        parts = [self.preprocessing.describe_resize(), describe_normalization(self.network)]
        if self.spec.threshold:
            parts.append(f"confidence {self.spec.threshold:g}")
        if self.spec.nms_iou:
            parts.append(f"NMS IoU {self.spec.nms_iou:g}")
        return ", ".join(parts)


class NetworkModel(Model[OutputT]):
    """Base class of a model that owns a network, as opposed to wrapping another model."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec)
        self.device = device
        self._checks = DeferredChecks(self.name)

    def require_finite_passes(self) -> None:
        self._checks.raise_failures()

    @cached_property
    def checksum(self) -> str:
        if self.spec.weights_file:
            return compute_file_digest(self.spec.weights_file)
        digest = hashlib.sha256()
        for weights in filter(torch.is_tensor, self.network.state_dict().values()):
            digest.update(weights.dequantize().cpu().numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        spec = self.spec
        # A dataclass is hashed by its field values, so the description identifies its subclass.
        content: list[object] = [
            self.preprocessing,
            self.preprocessing.describe_resize(),
            spec.statistics,
            spec.classes,
        ]
        if spec.kind != "hub" or spec.weights_file:  # The name identifies a hub model's weights.
            content.append(self.checksum)
        if spec.kind == "code" and spec.weights_file is None:
            # The user's original module is hashed, because running the copy may change its state.
            content.append(spec.build_network())
        return f"{self.name} {compute_fingerprint(*content)}"


class ModelWrapper(Model[Any]):
    """Base class of a decorator of `model`. It delegates everything that does not use gradients."""

    def __init__(self, model: Model[Any]) -> None:
        super().__init__(model.spec)
        self.model = model
        self.name = model.name
        self.task = model.task

    @property
    def classes(self) -> ClassNames:
        return self.model.classes

    @property
    def network(self) -> nn.Module:
        return self.model.network

    @property
    def fingerprint(self) -> str:
        return self.model.fingerprint

    @property
    def checksum(self) -> str:
        return self.model.checksum

    @property
    def signature(self) -> list[float]:
        return self.model.signature

    @property
    def surrogates(self) -> list[Model[Any]]:
        return self.model.surrogates

    def run_inference(self, images: Images) -> Any:
        return self.model.run_inference(images)

    def require_finite_passes(self) -> None:
        self.model.require_finite_passes()

    def validate_outputs(self, images: Images) -> None:
        self.model.validate_outputs(images)
