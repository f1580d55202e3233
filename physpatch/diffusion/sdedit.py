"""SDEdit (Meng et al., 2022): diffuse an image to an intermediate timestep, then run DDIM."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from physpatch.diffusion.prior import Prior


def sdedit(
    prior: Prior,
    images: Tensor,
    strengths: Sequence[float],
    noise: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    """Add noise to `images` and denoise them with deterministic DDIM steps.

    Args:
        prior: The diffusion model.
        images: `(B, 3, H, W)` in [0, 1], of any size. The result is differentiable in them, and
            is on their device.
        strengths: Descending timesteps, as fractions of the noise schedule. The first sets the
            noise level, and the denoiser is called once at each.
        noise: `(B, 3, H, W)` standard normal noise for the forward process.
        mask: `(B, 1, H, W)`, 1 where editable. The other pixels are replaced by the diffused
            `images` at every timestep (Diff-PGD, Algorithm 1), and are returned unchanged.

    Returns:
        `(B, 3, H, W)` in [0, 1]: the last prediction of x0.
    """
    height, width = images.shape[2:]
    padding = (0, -width % prior.size_multiple_px, 0, -height % prior.size_multiple_px)
    x0 = F.pad(2 * images - 1, padding, "replicate")
    epsilon = F.pad(noise, padding)
    padded_mask = None if mask is None else F.pad(mask, padding, "replicate")
    timestep_count = len(prior.alphas_cumprod)
    timesteps = [min(round(value * timestep_count), timestep_count - 1) for value in strengths]

    # With these initial values, the first DDIM update is the forward process q(x_t | x0).
    pred_x0 = x0
    pred_epsilon = epsilon
    for index, timestep in enumerate(timesteps, 1):
        alpha_prod_t = float(prior.alphas_cumprod[timestep])
        sqrt_alpha_prod = alpha_prod_t**0.5
        sqrt_one_minus_alpha_prod = (1 - alpha_prod_t) ** 0.5
        x_t = sqrt_alpha_prod * pred_x0 + sqrt_one_minus_alpha_prod * pred_epsilon
        if padded_mask is not None:
            original_x_t = sqrt_alpha_prod * x0 + sqrt_one_minus_alpha_prod * epsilon
            x_t = torch.lerp(original_x_t, x_t, padded_mask)
        if index < len(timesteps) and x_t.requires_grad:
            # Gradient checkpointing makes the peak memory independent of the number of timesteps.
            # The last call needs none, because the backward pass frees its activations first.
            pred_x0 = checkpoint(
                prior.predict_x0, x_t, timestep, use_reentrant=False, preserve_rng_state=False
            )
        else:
            pred_x0 = prior.predict_x0(x_t, timestep)
        pred_x0 = pred_x0.clamp(-1, 1)
        pred_epsilon = (x_t - sqrt_alpha_prod * pred_x0) / sqrt_one_minus_alpha_prod

    denoised = (pred_x0[..., :height, :width] + 1) / 2
    return denoised if mask is None else torch.lerp(images, denoised, mask)


def compute_ddim_strengths(ddim_steps: int, k: int) -> tuple[float, ...]:
    """Return the `k + 1` strengths for the last `k` steps of a `ddim_steps`-step DDIM schedule.

    The Diff-PGD paper's "DDIM50, K = 3" is `compute_ddim_strengths(50, 3)`.
    """
    return tuple(step / ddim_steps for step in range(k, -1, -1))


def sample_noise(images: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """Return standard normal noise with the shape and the device of `images`.

    There is one generator per image, so an image's noise does not depend on its batch. CPU
    generators give the same noise on every device, for one upload. Others need no transfer.
    """
    samples = [
        torch.randn(images.shape[1:], generator=generator, device=generator.device)
        for generator in generators
    ]
    return torch.stack(samples).to(images.device)
