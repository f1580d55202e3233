import pytest
import torch

from physpatch.optim import ElementwiseAdam, SharedMomentAdam, compute_gradient


def compute_quadratic_loss(parameter):
    return (parameter - torch.arange(4)).square().sum()


def test_elementwise_adam_matches_torch_adam_and_retains_no_graph():
    expected = torch.ones(4, requires_grad=True)
    torch_adam = torch.optim.Adam([expected], lr=0.1)
    parameter = torch.ones(4)
    adam = ElementwiseAdam([parameter], lr=0.1)
    for _ in range(30):
        torch_adam.zero_grad()
        compute_quadratic_loss(expected).backward()
        torch_adam.step()
        parameter.grad = compute_gradient(compute_quadratic_loss, parameter)
        adam.step()
        assert torch.allclose(parameter, expected, atol=1e-4)
        assert parameter.grad_fn is None
        assert parameter.grad.grad_fn is None


def test_compute_gradient_works_under_no_grad_and_does_not_modify_inputs():
    inputs = torch.ones(4)
    with torch.no_grad():
        gradient = compute_gradient(compute_quadratic_loss, inputs)
    assert gradient.tolist() == [2, 0, -2, -4]
    assert inputs.grad is None
    assert not inputs.requires_grad


@pytest.mark.parametrize(
    ("gradient", "expected_update"),
    [
        pytest.param([6.0, 8, 0, 0], [1.2, 1.6, 0, 0], id="divided-by-rms"),
        pytest.param([1.0] + [0] * 15, [2] + [0] * 15, id="clipped"),
    ],
)
def test_shared_moment_adam_update_is_proportional_to_gradient(gradient, expected_update):
    parameter = torch.zeros(len(gradient))
    parameter.grad = torch.tensor(gradient)
    SharedMomentAdam([parameter], lr=1).step()
    assert (-parameter).tolist() == pytest.approx(expected_update)


def test_step_does_not_modify_earlier_state_dict():
    parameter = torch.zeros(4)
    parameter.grad = torch.ones(4)
    adam = SharedMomentAdam([parameter], lr=1)
    adam.step()
    state = adam.state_dict()["state"][0]
    parameter.grad = torch.zeros(4)
    adam.step()
    assert state["step"] == 1
    assert state["exp_avg"].tolist() == [1] * 4
