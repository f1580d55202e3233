"""Enumeration of the region-of-interest forward passes that a model may support."""

from collections.abc import Callable, Iterator
from typing import Any

from physpatch.models.base import Model
from physpatch.models.roi.base import RoiForward
from physpatch.models.roi.convolution import iter_convolution_candidates
from physpatch.models.roi.tokens import iter_token_candidates
from physpatch.models.roi.tracing import LayerCall, trace_layer_calls

ROI_STRATEGIES: dict[str, Callable[[Model[Any], list[LayerCall]], Iterator[RoiForward]]] = {
    "convolution": iter_convolution_candidates,
    "tokens": iter_token_candidates,
}


def find_roi_candidates(model: Model[Any]) -> dict[str, list[RoiForward]]:
    """Return each strategy's candidates, in descending order of `compute_fraction`.

    A candidate whose exit layer is bypassed by a skip connection raises `RuntimeError` when run.
    """
    calls = trace_layer_calls(model)
    if not calls:
        return {}
    candidates = {}
    for name, iter_candidates in ROI_STRATEGIES.items():
        # Of exit layers with equal cost, the last is the outermost, such as a residual block.
        by_fraction = {roi.compute_fraction: roi for roi in iter_candidates(model, calls)}
        candidates[name] = list(reversed(by_fraction.values()))
    return candidates
