"""A patch attack on the traffic-sign classifiers, which shares no code with physpatch.

It optimises one unconstrained, untargeted patch for each class, through its own model of a print
and a pose. The patches are optimised on training images, and scored on test images.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.sign_classifiers import CLASS_COUNT

AREAS = 0.01, 0.02, 0.04, 0.08, 0.12, 0.18, 0.27  # fractions of the image
PATCH_PX = 16
STEPS = 300
LEARNING_RATE = 0.1
MAX_MARGIN = 5  # A view that is misclassified by more logits adds no gradient.
MAX_SHIFT = 0.15  # of the patch from the centre, as a fraction of the image's side
MAX_ROTATION_DEG = 15


def paste_patches(patches: Tensor, images: Tensor, area: float) -> Tensor:
    """Print one patch for each image, and paste it with a random pose and lighting."""

    def draw_uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(len(images), *shape).uniform_(low, high)

    gray = patches.mean(1, keepdim=True)
    muted = gray + draw_uniform(0.7, 1, 1, 1, 1) * (patches - gray)
    printed = (0.08 + 0.87 * muted) * draw_uniform(0.8, 1.1, 1, 1, 1)

    angles = draw_uniform(-MAX_ROTATION_DEG, MAX_ROTATION_DEG).deg2rad()
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1)
    linear = rotations.view(-1, 2, 2) / (math.sqrt(area) * draw_uniform(0.9, 1.1, 1, 1))
    translations = linear @ draw_uniform(-2 * MAX_SHIFT, 2 * MAX_SHIFT, 2, 1)
    grid = F.affine_grid(torch.cat([linear, translations], 2), list(images.shape), False)
    rgba = torch.cat([printed, torch.ones_like(gray)], 1)
    colors, alpha = F.grid_sample(rgba, grid, align_corners=False).split([3, 1], 1)
    return (colors + (1 - alpha) * images).clamp(0, 1)


def optimize_patches(network: nn.Module, images: Tensor, labels: Tensor, area: float) -> Tensor:
    """Return a `(CLASS_COUNT, 3, PATCH_PX, PATCH_PX)` patch for each class."""
    is_class_member = F.one_hot(labels, CLASS_COUNT).T.float()
    # The centres of random signs are better initial patches than noise.
    top, side = images.shape[2] // 4, images.shape[2] // 2
    initial_images = images[torch.randint(len(images), (CLASS_COUNT,))]
    crops = initial_images[..., top : top + side, top : top + side]
    patches = F.interpolate(crops, PATCH_PX, mode="bilinear").contiguous().requires_grad_()
    optimizer = torch.optim.Adam([patches], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS, LEARNING_RATE / 10)
    for _ in range(STEPS):
        batch = images[is_class_member.multinomial(1)[:, 0]]
        logits = network(paste_patches(patches, batch, area))
        other_logits = logits.masked_fill(torch.eye(CLASS_COUNT, dtype=torch.bool), -math.inf)
        margins = other_logits.logsumexp(1) - logits.diagonal()
        (patches.grad,) = torch.autograd.grad(-margins.clamp_max(MAX_MARGIN).sum(), patches)
        optimizer.step()
        schedule.step()
        patches.data.clamp_(0, 1)
    return patches.detach()


@torch.no_grad()
def measure_error_rate(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    predictions = torch.cat([network(batch).argmax(1) for batch in images.split(64)])
    return float((predictions != labels).float().mean())


def measure_area(
    network: nn.Module,
    training_split: Sequence[Tensor],
    test_split: Sequence[Tensor],
    first_index: int,
) -> float:
    """Return the area at 50% success, interpolated between two neighbours in `AREAS`.

    Args:
        first_index: The index in `AREAS` at which the search starts.
    """
    torch.manual_seed(0)
    test_images, test_labels = test_split
    rates: dict[int, float] = {}
    index = first_index
    while index not in rates:
        if not 0 <= index < len(AREAS):
            return 0 if index < 0 else math.inf
        patches = optimize_patches(network, *training_split, AREAS[index])
        patched_images = paste_patches(patches[test_labels], test_images, AREAS[index])
        rates[index] = measure_error_rate(network, patched_images, test_labels)
        index += 1 if rates[index] < 0.5 else -1
    lower = index if rates[index] < 0.5 else index - 1
    fraction = (0.5 - rates[lower]) / (rates[lower + 1] - rates[lower])
    return AREAS[lower] * (AREAS[lower + 1] / AREAS[lower]) ** fraction
