"""Isolation of a public function from process-wide state, and of that state from the function."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from threading import Lock
from typing import ParamSpec, TypeVar

from PIL import Image

from physpatch.rng import preserve_rng_state

MAX_IMAGE_PIXELS = 250_000_000  # Pillow's default limit rejects a 200-megapixel phone photo.

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _PixelLimitOverride:
    """A re-entrant context that raises Pillow's pixel limit while any thread is inside it.

    Pillow has only a global limit, which it checks when it opens or crops an image.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._entry_count = 0
        self._original_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._original_limit = Image.MAX_IMAGE_PIXELS
                if self._original_limit is not None:
                    Image.MAX_IMAGE_PIXELS = max(self._original_limit, MAX_IMAGE_PIXELS)
            self._entry_count += 1

    def __exit__(self, *_exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                Image.MAX_IMAGE_PIXELS = self._original_limit


PIXEL_LIMIT_OVERRIDE = _PixelLimitOverride()


def isolate_global_state(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a public function so that it neither depends on nor changes global state.

    During the call, torch's inference mode is disabled and Pillow's pixel limit is raised. Both
    are restored afterwards, as are the global random generators.
    """

    @wraps(function)
    def call_isolated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        torch = sys.modules.get("torch")  # If torch is not imported, inference mode is off.
        autograd_context = torch.inference_mode(False) if torch else nullcontext()
        with preserve_rng_state(), PIXEL_LIMIT_OVERRIDE, autograd_context:
            return function(*args, **kwargs)

    return call_isolated
