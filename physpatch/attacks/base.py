"""The inputs and the output that all digital attacks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from physpatch.diffusion.prior import Prior
from physpatch.errors import UserError, format_option
from physpatch.losses.style import StyleReference
from physpatch.models.base import GradientMode
from physpatch.models.classes import ClassNames
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import Objective, compute_margins, is_adversarial
from physpatch.objectives.registry import create_task_objective
from physpatch.rng import make_generator

# Maps `(B, classes)` logits and `(B,)` class indices to `(B,)` losses or to their reduction.
ClassificationLoss = Callable[[Tensor, Tensor], Tensor]


class AttackedModel(Protocol):
    """The part of `Ensemble` that digital attacks use. Each output is a list over the members."""

    @property
    def task(self) -> str: ...

    @property
    def classes(self) -> ClassNames: ...

    def forward(self, images: Tensor, /, gradient_mode: GradientMode = "fast") -> list[Any]: ...

    def predict(self, images: Tensor, /) -> list[Any]: ...

    def require_finite_passes(self) -> None: ...


def require_classifier(model: Ensemble) -> None:
    if model.task == "detect":
        raise UserError(
            f"{model.names[0]} is a detector, and digital attacks require a classifier.\n"
            f"Use optimize, or set {format_option('model')} to a classifier."
        )


@dataclass(frozen=True)
class AttackBatch:
    """Clean images, with the model to attack and the objective for each image.

    All tensors are on the model's device.

    Attributes:
        images: `(B, 3, H, W)` in [0, 1].
        labels: `(B,)` true class indices.
        target: One target class index, `(B,)` of them, or None for an untargeted attack.
        mask: `(B, 1, H, W)`, 1 where a pixel is editable and 0 elsewhere. None if all are.
        seed: Combined with each image's pixels to seed its diffusion noise.
        model: The white-box model.
        quantize: Whether to round the perturbation to multiples of 1/255.
        initial_delta: The `(B, 3, H, W)` perturbation to start from. None starts from zero.
        loss: Replaces the margin. It is maximised for `labels`, or minimised for `target`.
    """

    images: Tensor
    labels: Tensor
    target: int | Tensor | None
    mask: Tensor | None
    seed: int
    model: AttackedModel
    quantize: bool = True
    initial_delta: Tensor | None = None
    loss: ClassificationLoss | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, indices: Tensor | slice) -> "AttackBatch":
        """Return the images at `indices` as a batch."""
        tensors: dict[str, Any] = {
            name: value[indices] for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return replace(self, **tensors)

    @property
    def objective(self) -> Objective[Any]:
        return create_task_objective(self.model.task, self.labels, self.target)

    def compute_image_seeds(self) -> list[int]:
        """Return a seed for each image that depends only on `seed` and on its 8-bit pixels."""
        pixels = (self.images * 255).round().byte().cpu().numpy()
        return [
            make_generator("attack", self.seed, data=image.tobytes()).initial_seed()
            for image in pixels
        ]

    def apply_mask(self, values: Tensor) -> Tensor:
        """Return `(B, 3, H, W)` `values` with zeros at the pixels that are not editable."""
        return values if self.mask is None else values * self.mask

    def compute_output_losses(self, outputs: list[Any]) -> Tensor:
        """Return the `(B,)` losses to minimise, from the outputs of the ensemble's members.

        The default loss is the negative soft margin. Its gradient has the direction of the
        cross-entropy's gradient, but does not underflow for confident predictions.
        """
        if self.loss is None and len(outputs) == 1:
            return -self.objective.compute_margin(outputs[0], soft=True)
        if self.loss is None:
            return -compute_margins(self.objective, outputs, soft=True).mean(0)
        if self.target is None:
            sign, classes = -1, self.labels
        else:
            sign, classes = 1, torch.zeros_like(self.labels) + self.target
        losses = torch.stack([self.loss(logits, classes) for logits in outputs]).mean(0)
        return sign * losses.expand(len(self))

    def compute_image_losses(self, images: Tensor) -> Tensor:
        """Run the differentiable forward pass on `images`, and return the `(B,)` losses."""
        return self.compute_output_losses(self.model.forward(images))

    def is_successful(self, images: Tensor) -> Tensor:
        """Return `(B,)` booleans: whether `images` are adversarial for every member in float32."""
        return is_adversarial(self.objective, self.model.predict(images))

    def is_correct(self, outputs: list[Any]) -> Tensor:
        """Return `(members, B)` booleans: whether each prediction is the true label."""
        untargeted_objective = create_task_objective(self.model.task, self.labels)
        return compute_margins(untargeted_objective, outputs) <= 0


@dataclass(frozen=True)
class AuxiliaryNetworks:
    """The networks that an attack needs in addition to the attacked model.

    Attributes:
        prior: The diffusion prior. It is required if the config has `uses_prior`.
        style: The style reference and its feature extractor. It is required with `uses_style`.
        prior_name: The prior's name as the results record it, with no absolute path.
    """

    prior: Prior | None = None
    style: StyleReference | None = None
    prior_name: str | None = None


@dataclass(frozen=True)
class AttackOutput:
    """The result of an attack on one batch.

    Attributes:
        adversarial: `(B, 3, H, W)` adversarial images.
        step_counts: `(B,)` steps that each image took.
        norm_indices: `(B, 3, H, W)` indices into the config's `budgets`, which give the norm
            that bounds each element. None if there are fewer than two norms.
        extra_images: Further `(B, 3, H, W)` outputs, keyed by their names in `config.outputs`.
    """

    adversarial: Tensor
    step_counts: Tensor
    norm_indices: Tensor | None = None
    extra_images: dict[str, Tensor] = field(default_factory=dict)


def concatenate_outputs(outputs: Sequence[AttackOutput]) -> AttackOutput:
    """Return the outputs of one attack on consecutive batches as one output."""
    if len(outputs) == 1:
        return outputs[0]
    norm_indices = [output.norm_indices for output in outputs if output.norm_indices is not None]
    return AttackOutput(
        adversarial=torch.cat([output.adversarial for output in outputs]),
        step_counts=torch.cat([output.step_counts for output in outputs]),
        norm_indices=torch.cat(norm_indices) if norm_indices else None,
        extra_images={
            name: torch.cat([output.extra_images[name] for output in outputs])
            for name in outputs[0].extra_images
        },
    )
