"""Limiting the loss of clean accuracy, by interpolating towards the original weights."""

import copy
from dataclasses import replace

from torch import Tensor, nn

from physpatch.hardening.data import ImageSplit
from physpatch.models.base import ModelSpec
from physpatch.models.classifier import Classifier
from physpatch.models.loaders.state_dict import unwrap_network

# These fractions of the trained weights are tried in turn. At 0, the model is the original.
INTERPOLATIONS = 1, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.35, 0.2, 0
ACCURACY_TOLERANCE = 1e-9


def interpolate_state(
    original: dict[str, Tensor], trained: dict[str, Tensor], fraction: float
) -> dict[str, Tensor]:
    """Return a CPU state dict with the dtypes of `original`, whose tensors share no memory."""
    state = {}
    for key, start in original.items():
        start, end = start.cpu(), trained[key].cpu()
        if start.is_floating_point():
            mixed = start.float().lerp(end.float(), fraction).to(start.dtype)
        else:
            mixed = start.clone()
        state[key] = mixed.contiguous()
    return state


def select_weights(
    spec: ModelSpec, trained: nn.Module, validation: ImageSplit, min_accuracy: float
) -> tuple[dict[str, Tensor], float]:
    """Return the state dict nearest to `trained` that has `min_accuracy`, and its fraction.

    Args:
        spec: The original model.
    """
    candidate = copy.deepcopy(spec.build_network())
    original_state = copy.deepcopy(unwrap_network(candidate).state_dict())
    candidate_spec = replace(spec, build_network=lambda: candidate)
    for fraction in INTERPOLATIONS:
        state = interpolate_state(original_state, unwrap_network(trained).state_dict(), fraction)
        unwrap_network(candidate).load_state_dict(state)
        classifier = Classifier(candidate_spec, validation.model.device)
        accuracy = validation.measure_accuracy(classifier.predict)
        if accuracy.success_rate >= min_accuracy - ACCURACY_TOLERANCE:
            break
    return state, fraction
