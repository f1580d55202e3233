"""An ensemble of one or more models, whose output is the list of its members' outputs."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self
from weakref import WeakSet

import torch
from PIL import Image
from torch import Tensor, nn

from physpatch.errors import UserError, format_option
from physpatch.models.base import GradientMode, Model, ModelInputs
from physpatch.models.classes import ClassNames
from physpatch.models.defences.base import DefendedModel
from physpatch.models.preprocessing import Images
from physpatch.schemas.records import ModelIdentity

log = logging.getLogger(__name__)

# One command may put a network into several ensembles, and must log its preprocessing only once.
_logged_networks: WeakSet[nn.Module] = WeakSet()


class Ensemble:
    """Models that have the same task and classes. `physpatch.load_model` returns one.

    Attributes:
        preprocessings: The preprocessing of each member.
        preprocessing: The first member's, which determines the images that digital attacks save.
        options: The `ModelOptions` with which the members were loaded.
    """

    def __init__(
        self,
        members: Sequence[Model[Any]],
        device: torch.device,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.members = list(members)
        self.device = device
        self.names = [member.name for member in members]
        self.preprocessings = [member.preprocessing for member in members]
        self.preprocessing = self.preprocessings[0]
        self.options = dict(options or {})

    @property
    def task(self) -> str:
        return self.members[0].task

    @property
    def threshold(self) -> float | None:
        """The minimum confidence of a detection, or None for classifiers."""
        return self.members[0].spec.threshold

    @cached_property
    def classes(self) -> ClassNames:
        first, *others = self.members
        for other in others:
            if not first.classes.is_compatible_with(other.classes):
                raise UserError(
                    f"{first.name} and {other.name} have different classes.\n"
                    "An ensemble needs the same classes in the same order. "
                    f"Use {format_option('classes')} to name them."
                )
        return first.classes

    @property
    def identities(self) -> list[ModelIdentity]:
        return [
            ModelIdentity(
                name=member.name,
                checksum=member.checksum,
                preprocessing=member.describe_preprocessing(),
            )
            for member in self.members
        ]

    @property
    def notes(self) -> list[str]:
        """Caveats about approximate gradients. They are final only after `prepare_gradients`."""
        return [
            f"The gradients for {member.name} came from {member.gradient_source}, so the success "
            "rate is a lower bound: a stronger attack may exist."
            for member in self.members
            if member.gradient_source
        ]

    @property
    def undefended(self) -> "Ensemble | None":
        """The same models without their defence, or None if they have no defence."""
        models = [member.model for member in self.members if isinstance(member, DefendedModel)]
        return Ensemble(models, self.device, self.options | {"defence": None}) if models else None

    @property
    def is_prepared(self) -> bool:
        """Whether every member has passed the gradient check."""
        return all(member.is_prepared for member in self.members)

    def with_classes(self, classes: ClassNames) -> Self:
        """Return a copy that uses `classes` as its class names."""
        ensemble = copy.copy(self)
        ensemble.classes = classes
        return ensemble

    def preprocess(self, photos: Sequence[Image.Image]) -> ModelInputs:
        """Return one batch of the RGB `photos` for each distinct preprocessing."""
        return {
            preprocessing: preprocessing.preprocess_photos(photos)
            for preprocessing in dict.fromkeys(self.preprocessings)
        }

    def iter_member_inputs(self, inputs: ModelInputs) -> Iterator[tuple[Model[Any], Images]]:
        """Yield each member with its batch from `inputs`."""
        for member in self.members:
            yield member, inputs if isinstance(inputs, Tensor) else inputs[member.preprocessing]

    def predict(self, inputs: ModelInputs) -> list[Any]:
        """Return each member's exact output, without gradients."""
        outputs = [member.predict(images) for member, images in self.iter_member_inputs(inputs)]
        self._log_preprocessing()
        return outputs

    def forward(self, inputs: ModelInputs, gradient_mode: GradientMode = "fast") -> list[Any]:
        """Return each member's differentiable output. See `Model.forward`."""
        return [
            member.forward(images, gradient_mode)
            for member, images in self.iter_member_inputs(inputs)
        ]

    def require_finite_passes(self) -> None:
        """Raise `UserError` for NaN or infinity in any pass. See `Model.require_finite_passes`."""
        for member in self.members:
            member.require_finite_passes()

    def validate_outputs(self, inputs: ModelInputs) -> None:
        """Raise `UserError` if a member's output is constant or is decoded incorrectly."""
        for member, images in self.iter_member_inputs(inputs):
            member.validate_outputs(images)

    def prepare_gradients(self, inputs: ModelInputs) -> Self:
        """Return a copy whose members passed the gradient check. See `Model.prepare_gradients`."""
        if self.is_prepared:
            return self
        prepared = copy.copy(self)
        prepared.members = [
            member.prepare_gradients(images) for member, images in self.iter_member_inputs(inputs)
        ]
        return prepared

    def _log_preprocessing(self) -> None:
        """Log at the first prediction, because loading a run may load and discard other models."""
        for member in self.members:
            if member.network not in _logged_networks:
                _logged_networks.add(member.network)
                log.info("Model %s: %s.", member.name, member.describe_preprocessing())
