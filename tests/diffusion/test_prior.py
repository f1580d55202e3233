"""Windowed attention in a prior's UNet."""

import torch

from physpatch.diffusion.prior import apply_windowed_attention
from tests.support.networks import make_tiny_unet


def test_attention_windows_are_computed_independently():
    unet = make_tiny_unet()
    attention = unet.down_blocks[1].attentions[0]
    apply_windowed_attention(unet)
    features = torch.randn(1, 8, 16, 32)
    expected = torch.cat([attention(window.contiguous()) for window in features.chunk(2, 3)], 3)
    assert torch.allclose(unet.down_blocks[1].attentions[0](features), expected, atol=1e-5)
