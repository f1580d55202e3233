"""Small, randomly initialised networks that replace pretrained ones."""

import torch


def make_tiny_unet(**overrides):
    """Return a seeded two-level `UNet2DModel`. `overrides` replace entries of its config."""
    from diffusers import UNet2DModel

    torch.manual_seed(0)
    config = {
        "sample_size": 16,
        "block_out_channels": (8, 8),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return UNet2DModel(**config | overrides).eval()
