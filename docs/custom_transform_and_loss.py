"""Optimise a patch against a night-vision camera, with a penalty on its ink coverage.

Usage: python custom_transform_and_loss.py OUTPUT_DIRECTORY
"""

import sys

import torch
from kornia.color import rgb_to_grayscale
from skimage import data
from torchvision.transforms.functional import to_tensor

import physpatch

INK_WEIGHT = 5  # A loss of 1 weighs as much as one logit of attack margin.


def simulate_night_vision(images: torch.Tensor) -> torch.Tensor:
    """Map a rendered `(B, 3, H, W)` batch to noisy monochrome. This must be differentiable."""
    gray = rgb_to_grayscale(images)
    return (gray + 0.02 * torch.randn_like(gray)).expand_as(images)


def compute_ink_loss(patch: torch.Tensor) -> torch.Tensor:
    return INK_WEIGHT * (1 - patch).mean()


result = physpatch.optimize_patch(
    "resnet18.a1_in1k",
    backgrounds=to_tensor(data.coffee())[None],
    artwork=to_tensor(data.chelsea()),
    target="Yorkshire terrier",
    transform=simulate_night_vision,
    loss=compute_ink_loss,
    prior=None,
    scale=(0.35, 0.45),
)
print(result)
print(result.save(sys.argv[1]).report)
