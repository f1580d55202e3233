"""Conversion of the Diff-PGD paper's prior, guided-diffusion's 256 px ADM, to diffusers."""

import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pooch
import torch
from torch import Tensor

from physpatch.errors import format_option, wrap_errors

ADM_PRIOR_NAME = "adm"
CHECKPOINT_URL = (
    "https://openaipublic.blob.core.windows.net/diffusion/jul-2021/256x256_diffusion_uncond.pt"
)
CHECKPOINT_SHA256 = "a37c32fffd316cd494cf3f35b339936debdc1576dad13fe57c42399a5dbc78b1"
CACHE_KEY_LENGTH = 16

ATTENTION_HEAD_DIM = 64
CHANNEL_MULTIPLIERS = (1, 1, 2, 2, 4, 4)
BLOCKS_PER_LEVEL = 3

# These map guided-diffusion's layer names to those of `UNet2DModel`.
TOP_LEVEL_LAYER_NAMES = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
RESNET_LAYER_NAMES = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
ATTENTION_LAYER_NAMES = {"norm": "group_norm", "proj_out": "to_out.0", "qkv": "qkv"}
BLOCK_LAYER_NAMES = RESNET_LAYER_NAMES | ATTENTION_LAYER_NAMES
MID_BLOCK_MODULE_NAMES = ("resnets.0", "attentions.0", "resnets.1")


def get_converted_pipeline(name: str) -> Path:
    """Return the directory of a cached diffusers pipeline, converting it on first use.

    Args:
        name: "adm" to download the published checkpoint, or the path of a checkpoint file.
    """
    cache_directory = Path(pooch.os_cache("physpatch"))
    digest = CHECKPOINT_SHA256 if name == ADM_PRIOR_NAME else pooch.file_hash(name)
    pipeline_directory = cache_directory / f"adm-{digest[:CACHE_KEY_LENGTH]}"
    if pipeline_directory.is_dir():
        return pipeline_directory
    checkpoint_file = _download_checkpoint(cache_directory) if name == ADM_PRIOR_NAME else name
    hint = "Use guided-diffusion's 256x256_diffusion_uncond.pt."
    with wrap_errors(f"Cannot convert {checkpoint_file}", hint):
        state_dict = torch.load(checkpoint_file, "cpu", weights_only=True)
        unet = convert_checkpoint(state_dict, ATTENTION_HEAD_DIM)
    _save_pipeline_atomically(unet, pipeline_directory)
    return pipeline_directory


def convert_checkpoint(checkpoint: Mapping[str, Tensor], head_dim: int) -> Any:
    """Return a `UNet2DModel` that computes the same function as guided-diffusion's UNet.

    Args:
        checkpoint: The state dict of guided-diffusion's UNet.
        head_dim: The channels per attention head, which a state dict does not record.
    """
    from diffusers import UNet2DModel

    state_dict = _convert_state_dict(checkpoint, head_dim)
    base_channel_count = len(state_dict["conv_in.weight"])
    with torch.device("meta"):
        unet: Any = UNet2DModel(
            sample_size=256,
            out_channels=6,
            block_out_channels=tuple(base_channel_count * factor for factor in CHANNEL_MULTIPLIERS),
            down_block_types=("ResnetDownsampleBlock2D",) * 3 + ("AttnDownBlock2D",) * 3,
            up_block_types=("AttnUpBlock2D",) * 3 + ("ResnetUpsampleBlock2D",) * 3,
            downsample_type="resnet",
            upsample_type="resnet",
            resnet_time_scale_shift="scale_shift",
            attention_head_dim=head_dim,
            attn_norm_num_groups=32,
        )
    unet.load_state_dict(state_dict, assign=True)
    return unet


def _download_checkpoint(cache_directory: Path) -> str:
    hint = (
        f"Check the network connection, or download {CHECKPOINT_URL} manually and pass its path "
        f"as {format_option('prior')}."
    )
    with wrap_errors("Cannot download the adm prior", hint):
        checkpoint_file: str = pooch.retrieve(
            CHECKPOINT_URL, f"sha256:{CHECKPOINT_SHA256}", path=cache_directory, progressbar=True
        )
    return checkpoint_file


def _save_pipeline_atomically(unet: Any, pipeline_directory: Path) -> None:
    """Save to a temporary directory and rename it, so that no reader finds a partial pipeline."""
    from diffusers import DDPMPipeline, DDPMScheduler

    pipeline_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=pipeline_directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "adm")
        pipeline: Any = DDPMPipeline(unet, DDPMScheduler())
        pipeline.save_pretrained(staging_directory)
        # Another process may have finished the same conversion in the meantime.
        if not pipeline_directory.is_dir():
            staging_directory.rename(pipeline_directory)


def _convert_state_dict(checkpoint: Mapping[str, Tensor], head_dim: int) -> dict[str, Tensor]:
    state_dict = {}
    for key, tensor in checkpoint.items():
        original_name, _, parameter_name = key.rpartition(".")
        layer_name = _convert_layer_name(original_name)
        if tensor.ndim == 3:
            # A `Conv1d` with kernel size 1 becomes a `Linear`.
            tensor = tensor[..., 0]
        if not layer_name.endswith("qkv"):
            state_dict[f"{layer_name}.{parameter_name}"] = tensor
            continue
        # The fused projection's rows are ordered (head, qkv, channel), not (qkv, head, channel).
        projections = tensor.unflatten(0, (-1, 3, head_dim)).unbind(1)
        for projection_name, projection in zip(("to_q", "to_k", "to_v"), projections, strict=True):
            projection_key = f"{layer_name.removesuffix('qkv')}{projection_name}.{parameter_name}"
            state_dict[projection_key] = projection.flatten(0, 1).contiguous()
    return state_dict


def _convert_layer_name(name: str) -> str:
    """Map a name such as `input_blocks.1.0.in_layers.0` to `down_blocks.0.resnets.0.norm1`."""
    if name in TOP_LEVEL_LAYER_NAMES:
        return TOP_LEVEL_LAYER_NAMES[name]
    if match := re.fullmatch(r"middle_block\.(\d)\.(.+)", name):
        return f"mid_block.{MID_BLOCK_MODULE_NAMES[int(match[1])]}.{BLOCK_LAYER_NAMES[match[2]]}"

    block_list, block_index, module_index, layer = name.split(".", 3)
    is_encoder = block_list == "input_blocks"
    # The encoder's block 0 is `conv_in`, which belongs to no resolution level.
    first_block_index = 1 if is_encoder else 0
    level, index = divmod(int(block_index) - first_block_index, BLOCKS_PER_LEVEL)
    if layer in ATTENTION_LAYER_NAMES:
        module = f"attentions.{index}"
    elif is_encoder and index == BLOCKS_PER_LEVEL - 1:
        module = "downsamplers.0"
    elif not is_encoder and module_index != "0":
        module = "upsamplers.0"
    else:
        module = f"resnets.{index}"
    blocks = "down_blocks" if is_encoder else "up_blocks"
    return f"{blocks}.{level}.{module}.{BLOCK_LAYER_NAMES[layer]}"
