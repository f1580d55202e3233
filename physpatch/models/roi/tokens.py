"""A region-of-interest forward pass through the blocks of a vision transformer.

Only the prefix tokens and the window's tokens are computed. They still attend to the clean image's
cached keys and values, because the gradient is inaccurate without them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from physpatch.models.base import Model
from physpatch.models.preprocessing import Size
from physpatch.models.roi.base import (
    WINDOW_ALIGNMENT_PX,
    CachedActivations,
    LayerTransforms,
    RoiForward,
    RoiWindow,
)
from physpatch.models.roi.tracing import LayerCall

MAX_PREFIX_TOKENS = 8  # Class, distillation and register tokens precede the image tokens.

# Maps each attention module to its linear layers, of which the last is the output projection.
AttentionLayers = dict[nn.Module, list[nn.Module]]


class TokenRoiForward(RoiForward):
    """Selects the window's tokens at `entry_call`, and restores all tokens at `exit_call`.

    Args:
        token_px: The side length of the image region that one token embeds.
    """

    def __init__(
        self,
        model: Model[Any],
        entry_call: LayerCall,
        exit_call: LayerCall,
        token_px: int,
        attention_layers: AttentionLayers,
    ) -> None:
        super().__init__(model, entry_call.layer, exit_call.layer, exit_call.compute_fraction)
        self.token_px = token_px
        self.token_count = entry_call.input_shape[1]
        self.attention_layers = attention_layers
        self.qkv_layers = [layer for layers in attention_layers.values() for layer in layers[:-1]]

    @contextmanager
    def restrict_to_windows(self, activations: Sequence[CachedActivations]) -> Iterator[None]:
        with super().restrict_to_windows(activations), _WindowQueryMode(self):
            yield

    def get_token_indices(self, window: RoiWindow) -> Tensor:
        """Return the indices of the prefix tokens and of the tokens in `window`."""
        width, height = self.model.preprocessing.size
        token_px = self.token_px
        return _compute_token_indices(
            token_count=self.token_count,
            grid_size=(width // token_px, height // token_px),
            offset=(window.left // token_px, window.top // token_px),
            window_size=(window.width // token_px, window.height // token_px),
        )

    def _compute_activations(self, window: RoiWindow, clean_image: Tensor) -> CachedActivations:
        projections: dict[nn.Module, Tensor] = {}

        def record_projection(layer: nn.Module, _inputs: object, output: Tensor) -> None:
            projections[layer] = output

        exit_tokens = self._run_to_exit(clean_image, self.qkv_layers, record_projection)
        return CachedActivations(window, exit_tokens, projections)

    def _list_input_transforms(self) -> LayerTransforms:
        linear_layers = [layer for layers in self.attention_layers.values() for layer in layers]
        return [
            *((layer, self._select_tokens) for layer in (self.entry_layer, *linear_layers)),
            *((layer, self._pad_tokens) for layer in self.attention_layers),
        ]

    def _list_output_transforms(self) -> LayerTransforms:
        return [
            *((layer, self._merge_projections) for layer in self.qkv_layers),
            (self.exit_layer, self._merge_exit_tokens),
        ]

    def _select_tokens(
        self, _layer: nn.Module, tokens: Tensor, cached: CachedActivations
    ) -> Tensor:
        return tokens.index_select(1, self.get_token_indices(cached.window).to(tokens.device))

    def _pad_tokens(self, _layer: nn.Module, tokens: Tensor, cached: CachedActivations) -> Tensor:
        """Zero-pad to the full sequence length, from which an attention module derives shapes."""
        zeros = tokens.new_zeros(1, self.token_count, tokens.shape[2])
        return self._scatter_tokens(zeros, tokens, cached.window)

    def _merge_projections(
        self, layer: nn.Module, tokens: Tensor, cached: CachedActivations
    ) -> Tensor:
        return self._scatter_tokens(cached.layer_activations[layer], tokens, cached.window)

    def _merge_exit_tokens(
        self, _layer: nn.Module, tokens: Tensor, cached: CachedActivations
    ) -> Tensor:
        return self._scatter_tokens(cached.exit_activations, tokens, cached.window)

    def _scatter_tokens(
        self, all_tokens: Tensor, window_tokens: Tensor, window: RoiWindow
    ) -> Tensor:
        indices = self.get_token_indices(window).to(all_tokens.device)
        return all_tokens.index_copy(1, indices, window_tokens)


class _WindowQueryMode(TorchFunctionMode):
    """Restricts scaled dot-product attention to the queries whose outputs are used."""

    def __init__(self, roi: TokenRoiForward) -> None:
        super().__init__()
        self.roi = roi

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        active_batch = self.roi.active_batch
        is_unmasked = len(args) == 3 and kwargs.get("attn_mask") is None
        if not (func is F.scaled_dot_product_attention and active_batch and is_unmasked):
            return func(*args, **kwargs)
        queries, keys, values = args
        head_count, head_dim = queries.shape[1], queries.shape[3]
        indices = torch.stack([self.roi.get_token_indices(item.window) for item in active_batch])
        indices = indices.to(queries.device)[:, None, :, None].expand(-1, head_count, -1, head_dim)
        output = func(queries.gather(2, indices), keys, values, **kwargs)
        return torch.zeros_like(queries, dtype=output.dtype).scatter(2, indices, output)


def iter_token_candidates(model: Model[Any], calls: list[LayerCall]) -> Iterator[RoiForward]:
    """Yield a candidate that exits after each transformer block.

    Args:
        calls: The result of `trace_layer_calls`, whose first call is the patch embedding.
    """
    embedding = calls[0]
    token_px = embedding.input_shape[2] // embedding.output_shape[2]
    if WINDOW_ALIGNMENT_PX % token_px != 0:
        return
    image_token_count = math.prod(embedding.output_shape[2:])
    token_calls = [
        call
        for call in calls
        if len(call.input_shape) == 3
        and 0 <= call.input_shape[1] - image_token_count <= MAX_PREFIX_TOKENS
    ]
    blocks = [
        call
        for call in token_calls
        if call.has_type_suffix("Block", "Layer") and call.input_shape == call.output_shape
    ]
    attention_layers: AttentionLayers = {}
    for block in blocks:
        attention_calls = block.filter_submodule_calls(token_calls, "Attention")
        if not attention_calls:
            return
        attention = attention_calls[-1]  # The outermost of nested modules returns last.
        linear_calls = attention.filter_submodule_calls(token_calls, "Linear")
        if len(linear_calls) < 2:  # Hooks cannot intercept projections that are not modules.
            return
        attention_layers[attention.layer] = [call.layer for call in linear_calls]
        yield TokenRoiForward(model, blocks[0], block, token_px, dict(attention_layers))


@lru_cache
def _compute_token_indices(
    token_count: int, grid_size: Size, offset: Size, window_size: Size
) -> Tensor:
    """Return the prefix and window indices. Sizes and offsets are `(x, y)` in tokens."""
    grid_width, grid_height = grid_size
    left, top = offset
    width, height = window_size
    prefix_count = token_count - grid_height * grid_width
    grid = torch.arange(prefix_count, token_count).view(grid_height, grid_width)
    window_indices = grid[top : top + height, left : left + width].flatten()
    return torch.cat([torch.arange(prefix_count), window_indices])
