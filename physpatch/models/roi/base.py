"""The base class of forward passes that compute only a window between two layers.

The image outside the window is assumed to be unpatched, so its activations are cached from one
full forward pass. Hooks implement this, so the network's code is not modified. The result is an
approximation, whose gradient the caller must compare with the full gradient before using it.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from physpatch.models.base import Model

# Windows start at multiples of this, so an exit layer's stride must not exceed it.
WINDOW_ALIGNMENT_PX = 16
MAX_CACHE_ENTRIES = 64
MAX_CACHE_BYTES = 500e6


@dataclass(frozen=True)
class RoiWindow:
    """A region of a network's input, in pixels. Equal `frame_id`s denote the same clean image."""

    frame_id: int
    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True)
class CachedActivations:
    """The activations of a clean image that a forward pass on `window` needs.

    Attributes:
        exit_activations: The values that are merged with the window's at the exit layer.
        layer_activations: The values that are merged at intermediate layers.
    """

    window: RoiWindow
    exit_activations: Tensor
    layer_activations: dict[nn.Module, Tensor]

    @property
    def nbytes(self) -> int:
        tensors = self.exit_activations, *self.layer_activations.values()
        return sum(tensor.nbytes for tensor in tensors)


# Replaces the input or the output of a layer for one image, whose batch axis has size 1.
ActivationTransform = Callable[[nn.Module, Tensor, CachedActivations], Tensor]
LayerTransforms = list[tuple[nn.Module, ActivationTransform]]
ForwardHook = Callable[[nn.Module, Any, Tensor], Tensor | None]


class _EarlyExitError(Exception):
    """Aborts a forward pass at the exit layer."""


class RoiForward(ABC):
    """Restricts the layers of `model` from `entry_layer` to `exit_layer` to a window.

    Attributes:
        compute_fraction: The fraction of the network's multiplications up to `exit_layer`.
        active_batch: The cached activations of the images that are currently between the entry
            and the exit. It is empty at all other times.
    """

    def __init__(
        self,
        model: Model[Any],
        entry_layer: nn.Module,
        exit_layer: nn.Module,
        compute_fraction: float,
    ) -> None:
        self.model = model
        self.entry_layer = entry_layer
        self.exit_layer = exit_layer
        self.compute_fraction = compute_fraction
        self.active_batch: list[CachedActivations] = []
        self._cache: OrderedDict[RoiWindow, CachedActivations] = OrderedDict()

    def get_cached_activations(self, window: RoiWindow) -> CachedActivations | None:
        """Return the LRU cache's entry for `window`. On a miss, call `cache_activations`."""
        if window in self._cache:
            self._cache.move_to_end(window)
        return self._cache.get(window)

    def cache_activations(self, window: RoiWindow, clean_image: Tensor) -> CachedActivations:
        """Compute, cache and return the activations of a `(1, 3, H, W)` unpatched image."""
        activations = self._compute_activations(window, clean_image)
        self._cache[window] = activations
        if len(self._cache) > min(MAX_CACHE_ENTRIES, MAX_CACHE_BYTES / activations.nbytes):
            self._cache.popitem(last=False)
        return activations

    @contextmanager
    def restrict_to_windows(self, activations: Sequence[CachedActivations]) -> Iterator[None]:
        """Make the next `model.forward` compute only the windows.

        Args:
            activations: One entry for each image of that forward pass, in order.
        """
        activate_batch = partial(self._activate_batch, deque(activations))
        with ExitStack() as hooks:
            hooks.enter_context(self.entry_layer.register_forward_pre_hook(activate_batch))
            for layer, transform in self._list_input_transforms():
                input_hook = partial(self._transform_inputs, transform)
                hooks.enter_context(layer.register_forward_pre_hook(input_hook))
            for layer, transform in self._list_output_transforms():
                output_hook = partial(self._transform_output, transform)
                hooks.enter_context(layer.register_forward_hook(output_hook))
            hooks.enter_context(
                self.exit_layer.register_forward_hook(lambda *_: self.active_batch.clear())
            )
            yield

    @abstractmethod
    def _compute_activations(self, window: RoiWindow, clean_image: Tensor) -> CachedActivations: ...

    @abstractmethod
    def _list_input_transforms(self) -> LayerTransforms:
        """Return the layers whose first input is replaced, each with its transform."""

    @abstractmethod
    def _list_output_transforms(self) -> LayerTransforms:
        """Return the layers whose output is replaced, each with its transform."""

    @torch.no_grad()
    def _run_to_exit(
        self, images: Tensor, layers: Iterable[nn.Module], hook: ForwardHook
    ) -> Tensor:
        """Return the exit layer's output for `images`, with `hook` registered on `layers`."""
        exit_outputs: list[Tensor] = []

        def capture_output(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
            exit_outputs.append(output)
            raise _EarlyExitError

        with ExitStack() as hooks, suppress(_EarlyExitError):
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(hook))
            hooks.enter_context(self.exit_layer.register_forward_hook(capture_output))
            self.model.forward(images)
        return exit_outputs[0]

    def _activate_batch(
        self, pending: deque[CachedActivations], _layer: nn.Module, inputs: tuple[Any, ...]
    ) -> None:
        # A model may split its batch, so each call consumes only as many entries as it has images.
        self.active_batch = [pending.popleft() for _ in range(len(inputs[0]))]

    def _transform_inputs(
        self, transform: ActivationTransform, layer: nn.Module, inputs: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        return self._transform_batch(transform, layer, inputs[0]), *inputs[1:]

    def _transform_output(
        self, transform: ActivationTransform, layer: nn.Module, _inputs: object, output: Tensor
    ) -> Tensor:
        return self._transform_batch(transform, layer, output)

    def _transform_batch(
        self, transform: ActivationTransform, layer: nn.Module, batch: Tensor
    ) -> Tensor:
        samples = zip(batch.split(1), self.active_batch, strict=True)
        return torch.cat([transform(layer, sample, cached) for sample, cached in samples])
