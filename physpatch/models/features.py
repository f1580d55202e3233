"""Early convolutional features of any timm model, for content and style losses."""

from collections.abc import Callable
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.io.hub import LOAD_HINT, load_timm_network
from physpatch.models.preprocessing import Normalization

# Maps `(B, 3, H, W)` RGB images in [0, 1] to one feature map for each layer.
FeatureExtractor = Callable[[Tensor], list[Tensor]]

FEATURE_LAYER_COUNT = 5  # Diff-PGD uses the first five convolutions of VGG-19.


class _StopForwardError(Exception):
    """Aborts a forward pass once all the required feature maps are collected."""


def load_feature_extractor(name: str, device: torch.device) -> FeatureExtractor:
    """Return an extractor of the first `FEATURE_LAYER_COUNT` convolution outputs.

    Args:
        name: A timm model name.
        device: Where the network runs. The feature maps are returned on the images' device.
    """
    import timm

    with wrap_errors(f"Cannot load the feature network '{name}'", LOAD_HINT):
        network = load_timm_network(name)
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    if not convolutions:
        raise UserError(
            f"The feature network '{name}' has no convolutions to compute a style loss from.\n"
            f"Set {format_option('features')} to a CNN."
        )
    data_config = timm.data.resolve_model_data_config(network)
    has_fixed_size = network.pretrained_cfg.get("fixed_input_size")
    model = nn.Sequential(Normalization(data_config["mean"], data_config["std"]), network)
    model.eval().requires_grad_(False).to(device)
    return _ConvolutionFeatureExtractor(
        model, convolutions, device, data_config["input_size"][1:] if has_fixed_size else None
    )


class _ConvolutionFeatureExtractor:
    """Collects the outputs of `convolutions` with forward hooks."""

    def __init__(
        self,
        model: nn.Module,
        convolutions: list[nn.Conv2d],
        device: torch.device,
        input_size: tuple[int, int] | None,
    ) -> None:
        self._model = model
        self._device = device
        self._input_size = input_size
        self._feature_maps: list[Tensor] = []
        for convolution in convolutions:
            convolution.register_forward_hook(self._record_output)

    def __call__(self, images: Tensor) -> list[Tensor]:
        self._feature_maps.clear()
        inputs = F.interpolate(images, self._input_size) if self._input_size else images
        with suppress(_StopForwardError):
            self._model(inputs.to(self._device))
        return [feature_map.to(images.device) for feature_map in self._feature_maps]

    def _record_output(self, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        # The output is cloned because the following activation may be in-place.
        self._feature_maps.append(output.clone())
        if len(self._feature_maps) == FEATURE_LAYER_COUNT:
            raise _StopForwardError
