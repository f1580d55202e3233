"""The LGS and purification defences. Each maps `(B, 3, H, W)` RGB in [0, 1] to the same shape."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from physpatch.diffusion.prior import Prior
from physpatch.diffusion.sdedit import sdedit

LGS_WINDOW_PX = 15
LGS_OVERLAP_PX = 5
LGS_THRESHOLD = 0.1  # A window is smoothed if its mean normalised gradient magnitude is higher.
LGS_SMOOTHING_FACTOR = 2.3

PURIFICATION_STRENGTHS = (0.1,)  # This is one denoising step, from 10% of the noise schedule.


def apply_local_gradient_smoothing(images: Tensor) -> Tensor:
    """Attenuate regions with high image gradients (LGS; Naseer et al., 2019).

    The gradient magnitude is joint over the channels, so opposite colour edges cannot cancel.
    """
    padded = F.pad(images, (0, 1, 0, 1), "replicate")
    gradient_x = padded.diff(dim=3)[..., :-1, :]
    gradient_y = padded.diff(dim=2)[..., :-1]
    magnitude = ((gradient_x.square() + gradient_y.square()).sum(1, keepdim=True) + 1e-10).sqrt()
    magnitude = magnitude - magnitude.amin((2, 3), keepdim=True)
    magnitude = magnitude / magnitude.amax((2, 3), keepdim=True).clamp_min(1e-6)
    mask = _compute_high_gradient_mask(magnitude.detach())
    return images * (1 - (LGS_SMOOTHING_FACTOR * magnitude * mask).clamp_max(1))


def _compute_high_gradient_mask(magnitude: Tensor) -> Tensor:
    """Return the `(B, 1, H, W)` union of the windows whose mean exceeds `LGS_THRESHOLD`."""
    height, width = magnitude.shape[2:]
    stride = LGS_WINDOW_PX - LGS_OVERLAP_PX
    is_selected = F.avg_pool2d(magnitude, LGS_WINDOW_PX, stride, ceil_mode=True) > LGS_THRESHOLD
    kernel = magnitude.new_ones(1, 1, LGS_WINDOW_PX, LGS_WINDOW_PX)
    return F.conv_transpose2d(is_selected.float(), kernel, stride=stride)[..., :height, :width] > 0


# The backward pass would triple the cost, and the Jacobian is close to the identity.
@torch.no_grad()
def purify_images(
    prior: Prior, images: Tensor, noise: Tensor, strengths: Sequence[float] = PURIFICATION_STRENGTHS
) -> Tensor:
    """Apply diffusion purification (Nie et al., 2022): SDEdit with `noise` unknown to attacks."""
    return sdedit(prior, images, strengths, noise)
