"""NNPACK's Winograd convolution, compared with PyTorch's default convolution."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from physpatch.acceleration import enable_winograd


@pytest.mark.skipif(not torch.backends.nnpack.is_available(), reason="requires NNPACK")
@pytest.mark.parametrize("size", [(8, 8), (37, 50)])
def test_winograd_preserves_output_and_gradient(size):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1),
        nn.Conv2d(6, 6, 3, padding=1, bias=False),
        nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(6, 6, 3, padding=1, groups=2),
        nn.Conv2d(6, 4, 3, stride=2, padding=1),
    ).requires_grad_(False)
    images = torch.randn(2, 3, *size, requires_grad=True)
    actual = enable_winograd(deepcopy(network))(images)
    expected = network(images)
    assert torch.allclose(actual, expected, atol=1e-4)
    (actual_gradient,) = torch.autograd.grad(actual.square().sum(), images)
    (expected_gradient,) = torch.autograd.grad(expected.square().sum(), images)
    assert torch.allclose(actual_gradient, expected_gradient, atol=1e-4)
