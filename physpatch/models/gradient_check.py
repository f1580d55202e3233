"""A finite-difference check that detects gradient masking.

An attack fails on a model whose gradient is wrong, and that must not be reported as robustness.
Step sizes and amplitudes in this module are in 8-bit levels (1/255).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

LogitFunction = Callable[[Tensor], Tensor]  # Maps `(B, 3, H, W)` images to `(B, classes)` logits.

# Each fault is a predicate that follows the model's name in an error message.
NO_GRADIENT = "has no gradient"
INCORRECT_GRADIENT = "has a gradient that fails the finite-difference check"

GRADIENT_CHECK_IMAGE_COUNT = 4

# Steps along the gradient are whole levels, as in a saved file. A coarsely quantised model needs
# the larger steps.
GRADIENT_STEP_SIZES = 1, 4, 16
CONTINUOUS_STEP_SIZE = 0.03  # This is small enough to stay between a model's discontinuities.
TARGET_MARGIN_CHANGE = 0.25  # In logits per level. A deep network is nearly linear in this range.
MIN_CHANGE_RATIO = 0.5  # These bound the measured change divided by the predicted change.
MAX_CHANGE_RATIO = 1.5

RANDOM_STEP_SIZES = 0.1, 1, 4, 16
RANDOM_DIRECTION_RESOLUTION = 8
DIRECTION_COUNT = 3  # The number of random directions for each image and step size.
DITHERED_DIRECTION_COUNT = 8  # The dithered check has one step size, so it uses more directions.
MAX_UNEXPLAINED_VARIANCE = 0.15
MAX_QUANTIZED_UNEXPLAINED_VARIANCE = 0.5  # Quantisation adds noise to the measured change.

DITHER_AMPLITUDES = 0.5, 8  # The second separates ties by more than a whole-level step.


def select_check_images(images: Tensor) -> Tensor:
    """Return `GRADIENT_CHECK_IMAGE_COUNT` evenly spaced `images`, quantised to 8 bits."""
    indices = torch.linspace(0, len(images) - 1, GRADIENT_CHECK_IMAGE_COUNT).round().long()
    return (255 * images[indices].cpu()).round() / 255


def compute_margin_gradient(network: LogitFunction, images: Tensor, classes: Tensor) -> Tensor:
    """Return the margin's gradient with respect to `images`, or zeros if `network` has none.

    Args:
        classes: The `(B, 2)` class indices whose logit difference is the margin, or `(B, 1)`.
    """
    with torch.enable_grad():
        inputs = images.clone().requires_grad_()
        # The zero term connects the margin to `inputs` even if `network` detaches them.
        margin = _compute_pair_margins(network(inputs), classes).sum() + 0 * inputs.sum()
        return torch.autograd.grad(margin, inputs)[0]


def find_gradient_fault(
    network: LogitFunction,
    images: Tensor,
    *,
    is_quantized: bool = False,
    is_discontinuous: bool = False,
) -> str | None:
    """Compare the gradient of the top-2 margin at `images` with central differences.

    Args:
        images: `(B, 3, H, W)` images on the CPU.
        is_quantized: Whether `network` rounds, which widens the tolerance.
        is_discontinuous: Whether the output has discontinuities, as when a detector's proposals
            change. Only the direction of the gradient is then tested.

    Returns:
        `NO_GRADIENT`, `INCORRECT_GRADIENT`, or None if the gradient is correct.
    """
    logits = network(images)
    top_classes = logits.topk(min(2, logits.shape[1])).indices
    gradient = compute_margin_gradient(network, images, top_classes)
    if gradient.flatten(1).any(1).sum() <= len(images) / 2:
        return NO_GRADIENT

    generator = torch.Generator().manual_seed(0)
    check = _FiniteDifferenceCheck(
        network=network,
        images=images,
        classes=top_classes,
        gradient=gradient,
        generator=generator,
        is_quantized=is_quantized,
        is_discontinuous=is_discontinuous,
    )
    if check.passes_gradient_direction() and check.passes_random_directions(
        RANDOM_STEP_SIZES, DIRECTION_COUNT
    ):
        return None
    # In a flat or clipped region of an 8-bit image the inputs of a max pool are tied, so a correct
    # network is not differentiable there. Dithering breaks the ties, and preserves a real fault.
    for amplitude in DITHER_AMPLITUDES:
        dithered = _dither_images(images, amplitude, generator)
        gradient = compute_margin_gradient(network, dithered, top_classes)
        check = replace(check, images=dithered, gradient=gradient)
        if check.passes_gradient_direction():
            # Random directions are tested only once, so that a borderline fault gets no retries.
            is_valid = check.passes_random_directions(
                RANDOM_STEP_SIZES[:1], DITHERED_DIRECTION_COUNT
            )
            return None if is_valid else INCORRECT_GRADIENT
    return INCORRECT_GRADIENT


def sample_random_directions(images: Tensor, generator: torch.Generator) -> Tensor:
    """Return low-frequency noise with values in {-1, 0, 1} and the shape of `images`."""
    resolution = RANDOM_DIRECTION_RESOLUTION
    noise = torch.randn(len(images), 3, resolution, resolution, generator=generator)
    return F.interpolate(noise, images.shape[2:], mode="bilinear").round().clamp(-1, 1)


@dataclass(frozen=True)
class _FiniteDifferenceCheck:
    """Compares `gradient` with central differences of the margin at `images`."""

    network: LogitFunction
    images: Tensor
    classes: Tensor
    gradient: Tensor
    generator: torch.Generator
    is_quantized: bool
    is_discontinuous: bool

    def passes_gradient_direction(self) -> bool:
        """Return whether a step along the gradient has its predicted effect, at any step size."""
        step_sizes: list[float] = list(GRADIENT_STEP_SIZES)
        if self.is_discontinuous:
            step_sizes.append(CONTINUOUS_STEP_SIZE)
        return any(
            MIN_CHANGE_RATIO < self._measure_change_ratio(step_size) < MAX_CHANGE_RATIO
            for step_size in step_sizes
        )

    def passes_random_directions(self, step_sizes: Sequence[float], direction_count: int) -> bool:
        """Return whether the gradient predicts the effect of random steps, at any step size.

        A gradient that omits a branch of the network is correct along itself, but fails here.
        """
        if self.is_discontinuous:
            return True
        max_variance = (
            MAX_QUANTIZED_UNEXPLAINED_VARIANCE if self.is_quantized else MAX_UNEXPLAINED_VARIANCE
        )
        return any(
            self._measure_unexplained_variance(step_size, direction_count) < max_variance
            for step_size in step_sizes
        )

    def _measure_change_ratio(self, step_size: float) -> float:
        """Return the median of measured over predicted change, for a sparse sign-gradient step."""
        density = 255 * TARGET_MARGIN_CHANGE / self.gradient.abs().sum((1, 2, 3), keepdim=True)
        mask = torch.rand(self.images.shape, generator=self.generator) < density
        measured, predicted = self._compute_changes(mask * self.gradient.sign() * step_size / 255)
        return float((measured / predicted).nanmedian())

    def _measure_unexplained_variance(self, step_size: float, direction_count: int) -> float:
        """Return the fraction of the change in random directions that is not predicted."""
        steps = [
            sample_random_directions(self.images, self.generator) * step_size / 255
            for _ in range(direction_count)
        ]
        measured, predicted = torch.cat([self._compute_changes(step) for step in steps], 1)
        return float(1 - torch.cosine_similarity(measured, predicted, 0, eps=1e-30) ** 2)

    def _compute_changes(self, step: Tensor) -> Tensor:
        """Return the measured and the predicted change of each image's margin, as `(2, B)`."""
        upper = (self.images + step).clamp(0, 1)
        lower = (self.images - step).clamp(0, 1)
        measured = _compute_pair_margins(self.network(upper) - self.network(lower), self.classes)
        predicted = (self.gradient * (upper - lower)).sum((1, 2, 3))
        return torch.stack([measured, predicted]).detach()


def _compute_pair_margins(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the `(B,)` logit difference of each row's two `classes`, or the logit of its one."""
    selected = logits.gather(1, classes)
    return selected[:, 1] - selected[:, 0] if classes.shape[1] > 1 else selected[:, 0]


def _dither_images(images: Tensor, amplitude: float, generator: torch.Generator) -> Tensor:
    """Add up to `amplitude` levels of noise, reflected at 0 and 1 so that no pixel is clipped."""
    noise = 2 * amplitude * (torch.rand(images.shape, generator=generator) - 0.5) / 255
    return 1 - (1 - (images + noise).abs()).abs()
