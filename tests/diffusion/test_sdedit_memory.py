"""The memory that differentiating through SDEdit requires."""

import torch

from physpatch.diffusion.prior import load_prior
from physpatch.diffusion.sdedit import compute_ddim_strengths, sdedit


def count_saved_elements(prior, strengths):
    """Return the number of tensor elements that autograd saves during one SDEdit."""
    element_counts = []
    images = torch.rand(1, 3, 32, 32, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: element_counts.append(tensor.numel()), id
    ):
        sdedit(prior, images, strengths, torch.zeros(1, 3, 32, 32))
    return sum(element_counts)


def test_checkpointing_bounds_memory_of_multi_step_sdedit(tiny_prior):
    prior = load_prior(str(tiny_prior), torch.device("cpu"))
    single_step_count = count_saved_elements(prior, [0.06])
    assert count_saved_elements(prior, compute_ddim_strengths(50, 8)) < 1.5 * single_step_count
