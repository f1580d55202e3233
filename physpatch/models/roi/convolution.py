"""A region-of-interest forward pass through the early stages of a convolutional network.

At the exit layer, the change that the patch causes in the window is added to the clean image's
feature map. Intermediate convolutions also get a halo correction: the contribution of the features
beyond the window's edge. A convolution is linear, so that contribution is an additive constant.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from physpatch.models.base import Model
from physpatch.models.roi.base import (
    WINDOW_ALIGNMENT_PX,
    CachedActivations,
    LayerTransforms,
    RoiForward,
    RoiWindow,
)
from physpatch.models.roi.tracing import LayerCall

EXIT_STRIDES = 4, 8, WINDOW_ALIGNMENT_PX
MIN_HALO_STRIDE = 8  # At a smaller stride, the window's edge is many features away from the patch.


class ConvolutionRoiForward(RoiForward):
    """Crops the image to the window at `entry_call`, and restores the full map at `exit_call`.

    Args:
        exit_stride: The stride of the exit layer's feature map, in input pixels.
        halo_strides: The feature-map stride of each convolution that gets a halo correction.
    """

    def __init__(
        self,
        model: Model[Any],
        entry_call: LayerCall,
        exit_call: LayerCall,
        exit_stride: int,
        halo_strides: dict[nn.Module, int],
    ) -> None:
        super().__init__(model, entry_call.layer, exit_call.layer, exit_call.compute_fraction)
        self.exit_stride = exit_stride
        self.halo_strides = halo_strides

    def _compute_activations(self, window: RoiWindow, clean_image: Tensor) -> CachedActivations:
        """Run the full image and then the window alone, and store the differences."""
        halos: dict[nn.Module, Tensor] = {}

        def record_full_output(layer: nn.Module, _inputs: object, output: Tensor) -> None:
            halos[layer] = _crop_to_window(output, window, self.halo_strides[layer]).clone()

        def correct_window_output(layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
            halos[layer] -= output
            return output + halos[layer]

        def crop_input(_layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return _crop_to_window(inputs[0], window), *inputs[1:]

        full_features = self._run_to_exit(clean_image, self.halo_strides, record_full_output)
        with self.entry_layer.register_forward_pre_hook(crop_input):
            window_features = self._run_to_exit(
                clean_image, self.halo_strides, correct_window_output
            )
        residual = self._add_window_features(full_features, -window_features, window)
        return CachedActivations(window, residual, halos)

    def _list_input_transforms(self) -> LayerTransforms:
        return [(self.entry_layer, _crop_image)]

    def _list_output_transforms(self) -> LayerTransforms:
        transforms: LayerTransforms = [(layer, _add_halo) for layer in self.halo_strides]
        return [*transforms, (self.exit_layer, self._restore_feature_map)]

    def _restore_feature_map(
        self, _layer: nn.Module, window_features: Tensor, cached: CachedActivations
    ) -> Tensor:
        return self._add_window_features(cached.exit_activations, window_features, cached.window)

    def _add_window_features(
        self, full_features: Tensor, window_features: Tensor, window: RoiWindow
    ) -> Tensor:
        top = window.top // self.exit_stride
        left = window.left // self.exit_stride
        bottom = full_features.shape[2] - top - window_features.shape[2]
        right = full_features.shape[3] - left - window_features.shape[3]
        return full_features + F.pad(window_features, (left, right, top, bottom))


def iter_convolution_candidates(model: Model[Any], calls: list[LayerCall]) -> Iterator[RoiForward]:
    """Yield a candidate for each feature map in `calls` whose stride is in `EXIT_STRIDES`.

    Args:
        calls: The result of `trace_layer_calls`, whose first call receives the image.
    """
    width, height = model.preprocessing.size
    halo_strides: dict[nn.Module, int] = {}
    for call, stride in product(calls, EXIT_STRIDES):
        if call.output_shape[2:] != (math.ceil(height / stride), math.ceil(width / stride)):
            continue
        layer = call.layer
        has_overlapping_kernel = isinstance(layer, nn.Conv2d) and layer.kernel_size > layer.stride
        if has_overlapping_kernel and stride >= MIN_HALO_STRIDE:
            halo_strides[layer] = stride
        yield ConvolutionRoiForward(model, calls[0], call, stride, dict(halo_strides))


def _crop_image(_layer: nn.Module, image: Tensor, cached: CachedActivations) -> Tensor:
    return _crop_to_window(image, cached.window)


def _add_halo(layer: nn.Module, window_features: Tensor, cached: CachedActivations) -> Tensor:
    return window_features + cached.layer_activations[layer]


def _crop_to_window(features: Tensor, window: RoiWindow, stride: int = 1) -> Tensor:
    top = window.top // stride
    left = window.left // stride
    return features[..., top : top + window.height // stride, left : left + window.width // stride]
