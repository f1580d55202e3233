"""MPS is selected only if it has the backward kernels that rendering needs."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from physpatch import UserError
from physpatch.device import has_rendering_kernels, select_device

CPU = torch.device("cpu")
MPS = torch.device("mps")


@pytest.mark.parametrize("operator", ["grid_sample", "interpolate"])
def test_missing_backward_kernel_is_detected(monkeypatch, operator):
    def raise_not_implemented(_gradient):
        raise NotImplementedError

    def run_without_backward(source, *_arguments, **_options):
        output = source.clone()
        output.register_hook(raise_not_implemented)
        return output

    with torch.inference_mode():
        assert has_rendering_kernels(CPU)
    monkeypatch.setattr(F, operator, run_without_backward)
    assert not has_rendering_kernels(CPU)


@pytest.mark.parametrize(("has_kernels", "expected"), [(True, MPS), (False, CPU)])
def test_default_device_depends_on_mps_kernels(monkeypatch, has_kernels, expected):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: MPS)
    monkeypatch.setattr("physpatch.device.has_rendering_kernels", lambda _: has_kernels)
    assert select_device() == expected


def test_explicit_mps_without_kernels_is_rejected(monkeypatch):
    monkeypatch.setattr(torch, "zeros", lambda *_, device: SimpleNamespace(device=MPS))
    monkeypatch.setattr("physpatch.device.has_rendering_kernels", lambda _: False)
    with pytest.raises(UserError, match="device='cpu'"):
        select_device("mps")
