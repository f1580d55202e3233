"""BPDA modes change gradients and preserve outputs."""

import pytest
import torch
from torch import nn

from physpatch.models.bpda import SmoothReLUMode


@pytest.mark.parametrize("in_place", [False, True])
def test_smooth_relu_has_sigmoid_gradient_and_exact_output(in_place):
    inputs = torch.linspace(-2, 2, 41)[None].requires_grad_()
    with SmoothReLUMode():
        output = nn.ReLU(in_place)(inputs.clone())
    (gradient,) = torch.autograd.grad(output.sum(), inputs)
    assert torch.equal(output, inputs.relu())
    assert gradient[0, ::20].tolist() == pytest.approx([0, 0.5, 1], abs=0.01)


def test_smooth_relu_takes_its_scale_from_each_image():
    """Each image's values are plus and minus its standard deviation, so the slope is sigmoid(5)."""
    signs = torch.tensor([1.0, -1.0]).view(1, 2, 1, 1).expand(1, 2, 3, 6)
    inputs = torch.cat([0.01 * signs, 100 * signs]).requires_grad_()
    with SmoothReLUMode():
        output = inputs.relu()
    (gradient,) = torch.autograd.grad(output.sum(), inputs)
    torch.testing.assert_close(gradient, (5 * signs).sigmoid().expand_as(inputs))
