"""Comparison of a model's passes on the simulated device with those on the CPU."""

from unittest import mock

import torch

import physpatch
from physpatch.objectives.base import compute_margins
from physpatch.objectives.registry import create_task_objective
from tests.support.simulated_device import DEVICE


def compute_gradient(model, images, objective):
    """Return the soft margins of a smoothed forward pass, and their gradient."""
    images = images.detach().requires_grad_()
    margins = compute_margins(objective, model.forward(images, "smooth"), soft=True)
    return margins.detach(), torch.autograd.grad(margins.sum(), images)[0]


def create_objective(model, images):
    """Return a targeted objective whose labels and object boxes are on the device of `images`."""
    labels = torch.full((len(images),), 1, device=images.device)
    boxes = torch.tensor([0.3, 0.2, 0.8, 0.6], device=images.device).expand(len(images), 4)
    return create_task_objective(model.task, labels, 2).with_object_boxes(boxes)


def count_operators(counts, run_pass):
    """Return the operator count of a warmed-up `run_pass`, which must make no transfer."""
    run_pass()
    counts.clear()
    run_pass()
    assert (counts["upload"], counts["download"]) == (0, 0)
    return counts["operation"]


def count_gradient_operators(counts, model, images):
    objective = create_objective(model, images)
    return count_operators(counts, lambda: compute_gradient(model, images, objective))


# The simulated device runs in float32, so the CPU must not use bfloat16.
@mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", mock.Mock(return_value=False))
def assert_outputs_match_cpu(options, images):
    """Compare the margins and the gradient of `load_model`, and return the model on the device."""
    results = []
    for device in "cpu", DEVICE:
        inputs = images.to(device)
        model = physpatch.load_model(**options, device=device).prepare_gradients(inputs)
        objective = create_objective(model, inputs)
        exact_margins = compute_margins(objective, model.predict(inputs))
        results.append([exact_margins, *compute_gradient(model, inputs, objective)])
    for expected, actual in zip(*results, strict=True):
        assert actual.device == DEVICE
        assert (actual.cpu() - expected).norm() < 1e-3 * expected.norm()
    return model


def assert_device_matches_cpu(counts, options, images):
    """Also require no transfer, and equal operator counts for 2 and for all 8 `images`."""
    model = assert_outputs_match_cpu(options, images)
    inputs = images.to(DEVICE)
    small_batch_count = count_gradient_operators(counts, model, inputs[:2])
    assert count_gradient_operators(counts, model, inputs) == small_batch_count
    return model
