"""An accelerated network is equivalent to the original."""

import pytest
import torch
from torch import nn

from physpatch.acceleration import accelerate_network
from tests.support.classifiers import BatchNormClassifier


@pytest.mark.parametrize("variant", ["standard", "reuses_conv_output", "uses_view"])
def test_accelerated_network_matches_original(variant):
    network = BatchNormClassifier(variant).eval().requires_grad_(False)
    images = torch.rand(4, 3, 8, 8)
    accelerated = accelerate_network(network, images[:2], torch.bfloat16)
    assert torch.allclose(accelerated(images), network(images), atol=0.03)


def test_batch_norm_is_folded_into_convolution():
    network = BatchNormClassifier().eval().requires_grad_(False)
    accelerated = accelerate_network(network, torch.rand(2, 3, 8, 8), torch.bfloat16)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in accelerated.modules())
