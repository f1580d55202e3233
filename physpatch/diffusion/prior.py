"""Loading an unconditional pixel-space DDPM as a predictor of x0 for images of any size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from physpatch.acceleration import AcceleratedModule, enable_winograd, supports_winograd
from physpatch.device import get_fast_dtype
from physpatch.diffusion.adm import ADM_PRIOR_NAME, get_converted_pipeline
from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.io.hub import LOAD_HINT, load_cache_first, validate_hub_name
from physpatch.rng import preserve_rng_state

PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")
LATENT_PIPELINE_COMPONENTS = {"vae", "vqvae", "text_encoder"}
DEFAULT_SAMPLE_SIZE_PX = 256
# In a smaller attention window, the overhead of the extra calls outweighs the saving.
MIN_WINDOW_SIZE = 16


@dataclass(frozen=True)
class Prior:
    """A diffusion model, reduced to what SDEdit needs.

    Attributes:
        predict_x0: Maps `(B, 3, H, W)` x_t and its integer timestep to the predicted x0. Both
            images are scaled to [-1, 1].
        alphas_cumprod: `(timesteps,)` cumulative products of the schedule's alphas (alpha bar).
        size_multiple_px: The UNet's downsampling factor, which must divide H and W.
    """

    predict_x0: Callable[[Tensor, int], Tensor]
    alphas_cumprod: Tensor
    size_multiple_px: int


@preserve_rng_state()
def load_prior(name: str, device: torch.device) -> Prior:
    """Load a diffusers pipeline that has an unconditional `UNet2DModel`.

    Args:
        name: A hub id, a pipeline directory, "adm", or the path of a guided-diffusion checkpoint.
        device: The device on which the UNet runs.
    """
    from diffusers import DDPMScheduler

    if name == ADM_PRIOR_NAME or Path(name).is_file():
        name = str(get_converted_pipeline(name))
    validate_hub_name(name)
    load_components = partial(_load_components, display_name=name)
    with wrap_errors(f"Cannot load the prior '{name}'", LOAD_HINT):
        unet, scheduler_config = load_cache_first(load_components, name)

    option = format_option("prior", name)
    is_unconditional_rgb = unet.config.in_channels == 3 and not unet.class_embedding
    if not is_unconditional_rgb or "beta_schedule" not in scheduler_config:
        raise UserError(
            f"{option} is not an unconditional RGB DDPM.\n"
            "Use a prior with 3 input channels, no class embedding and a beta_schedule."
        )
    hint = "Use a prior whose beta_schedule DDPMScheduler supports."
    with wrap_errors(f"Cannot build the noise schedule of {option}", hint):
        scheduler: Any = DDPMScheduler.from_config(scheduler_config)
    prediction_type = scheduler.config.prediction_type
    if prediction_type not in PREDICTION_TYPES:
        raise UserError(
            f"{option} predicts '{prediction_type}', which is not supported.\n"
            f"Use a prior whose prediction_type is one of {', '.join(PREDICTION_TYPES)}."
        )
    return make_prior(unet.to(device), scheduler)


def make_prior(unet: Any, scheduler: Any) -> Prior:
    """Build a `Prior` from a diffusers UNet and scheduler.

    `unet` is modified in place: it is frozen, and optimised for the device that it is on.
    """
    unet.eval().requires_grad_(False)
    apply_windowed_attention(unet)
    device = unet.device
    denoiser: nn.Module = _X0Predictor(
        unet, scheduler.alphas_cumprod, scheduler.config.prediction_type
    )
    if device.type != "cpu":
        _convert_layers(unet, get_fast_dtype(device))
    elif supports_winograd(device):
        denoiser = enable_winograd(denoiser)
    else:
        denoiser = AcceleratedModule(denoiser, get_fast_dtype(device))

    def predict_x0(x_t: Tensor, timestep: int) -> Tensor:
        pred_x0: Tensor = denoiser(x_t.to(device), timestep)
        return pred_x0.to(x_t.device)

    downsampling_count = len(unet.config.block_out_channels) - 1
    return Prior(predict_x0, scheduler.alphas_cumprod, size_multiple_px=2**downsampling_count)


def apply_windowed_attention(unet: Any) -> None:
    """Restrict each attention layer of a `UNet2DModel` to windows of its training resolution.

    The UNet's cost is then linear in the image's area. Tiling the whole image would leave seams,
    whereas here the convolutions still cover the entire feature map.
    """
    sample_size_px = int(torch.tensor(unet.config.sample_size or DEFAULT_SAMPLE_SIZE_PX).max())
    blocks_with_levels = [
        *enumerate(unet.down_blocks),
        *enumerate(reversed(unet.up_blocks)),
        (len(unet.down_blocks) - 1, unet.mid_block),
    ]
    for level, block in blocks_with_levels:
        window_size = max(sample_size_px // 2**level, MIN_WINDOW_SIZE)
        for index, attention in enumerate(getattr(block, "attentions", [])):
            if attention is not None:
                block.attentions[index] = _WindowedAttention(attention, window_size)


def _convert_layers(unet: nn.Module, dtype: torch.dtype) -> None:
    """Make `unet` run channels-last in `dtype`, except for its timestep projection.

    CUDA's autocast would convert every feature map to float32 and back around each group norm,
    whose kernel accumulates in float32 for any input.
    """
    for layer in unet.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.GroupNorm):
            layer.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


class _X0Predictor(nn.Module):
    """Converts a UNet's output to a prediction of x0, for each of `PREDICTION_TYPES`."""

    def __init__(self, unet: Any, alphas_cumprod: Tensor, prediction_type: str) -> None:
        super().__init__()
        self.unet = unet
        self.alphas_cumprod = alphas_cumprod
        self.prediction_type = prediction_type

    def forward(self, x_t: Tensor, timestep: int) -> Tensor:
        sample = x_t.to(self.unet.conv_in.weight.dtype)
        timesteps = torch.full((1,), timestep, device=x_t.device)  # An int would be uploaded.
        # Channels after the third are a learned variance, which DDIM does not use.
        model_output: Tensor = self.unet(sample, timesteps).sample[:, :3].float()
        if self.prediction_type == "sample":
            return model_output
        alpha_prod_t = float(self.alphas_cumprod[timestep])
        sqrt_alpha_prod = math.sqrt(alpha_prod_t)
        sqrt_one_minus_alpha_prod = math.sqrt(1 - alpha_prod_t)
        if self.prediction_type == "v_prediction":
            return sqrt_alpha_prod * x_t - sqrt_one_minus_alpha_prod * model_output
        return (x_t - sqrt_one_minus_alpha_prod * model_output) / sqrt_alpha_prod


class _WindowedAttention(nn.Module):
    """Applies `attention` separately to non-overlapping windows of at most `window_size`."""

    def __init__(self, attention: nn.Module, window_size: int) -> None:
        super().__init__()
        self.attention = attention
        self.window_size = window_size

    def forward(self, features: Tensor, **options: Any) -> Tensor:
        row_count = math.ceil(features.shape[2] / self.window_size)
        column_count = math.ceil(features.shape[3] / self.window_size)
        rows = []
        for row in features.tensor_split(row_count, dim=2):
            windows = row.tensor_split(column_count, dim=3)
            rows.append([self.attention(window.contiguous(), **options) for window in windows])
        output = torch.cat([torch.cat(row, dim=3) for row in rows], dim=2)
        # The copy restores the memory format of `features`, which the adjacent layers use.
        return torch.empty_like(features, dtype=output.dtype).copy_(output)


def _load_components(name: str, display_name: str, **options: Any) -> tuple[Any, Any]:
    """Return a pipeline's UNet and its scheduler's configuration.

    Args:
        name: A hub id, or a directory such as a cached snapshot.
        display_name: The name that the user passed, for error messages.
        options: Keywords for diffusers' loaders, such as `local_files_only`.
    """
    from diffusers import DDIMScheduler, DiffusionPipeline, UNet2DModel

    if LATENT_PIPELINE_COMPONENTS & set(DiffusionPipeline.load_config(name, **options)):
        raise UserError(
            f"{format_option('prior', display_name)} is a latent or text-driven model.\n"
            "Use an unconditional pixel-space model, such as google/ddpm-cifar10-32."
        )
    is_nested = _has_component_directories(name, **options)
    unet = UNet2DModel.from_pretrained(name, subfolder="unet" if is_nested else None, **options)
    scheduler_config = DDIMScheduler.load_config(
        name, subfolder="scheduler" if is_nested else None, **options
    )
    return unet, scheduler_config


def _has_component_directories(name: str, **options: Any) -> bool:
    """Return False for early pipelines, such as the default prior, which have a flat layout."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    if Path(name).is_dir():
        return Path(name, "unet").is_dir()
    try:
        return bool(hf_hub_download(name, "unet/config.json", **options))
    except EntryNotFoundError:
        return False
