"""An `nn.Module`, passed directly or returned by `file.py:function` with isolated imports."""

import re
import runpy
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from physpatch.acceleration import create_frozen_copy
from physpatch.errors import UserError, format_option
from physpatch.models.base import ModelSpec
from physpatch.models.detectors import torchvision
from physpatch.models.loaders.options import LoadOptions
from physpatch.models.preprocessing import (
    DEFAULT_INPUT_SIZE,
    InputAdapter,
    InputLayout,
    Normalization,
    Preprocessing,
    Size,
)
from physpatch.units import NORMALIZATION_PRESETS

FUNCTION_REFERENCE_PATTERN = re.compile(r"\.py(:\w*)?$")
# A module under one of these directories is never treated as the user's code.
LIBRARY_DIRECTORIES = (*sysconfig.get_paths().values(), str(Path(__file__).parents[2]))


def is_function_reference(name: str) -> bool:
    """Return whether `name` is `file.py:function`. The function name may be missing."""
    return FUNCTION_REFERENCE_PATTERN.search(name) is not None


def resolve_spec(name: str, options: LoadOptions) -> ModelSpec | None:
    """Return the spec of `file.py:function`, or None for any other name."""
    if not is_function_reference(name):
        return None
    return build_module_spec(Path(name).name, load_module(name), options)


def load_module(reference: str) -> nn.Module:
    """Execute `file.py:function`, and return the module that the function creates.

    The file's local imports are visible only while it is executed and during the module's
    `forward`. Its standard output is redirected to standard error while it is executed.
    """
    filename, _, function_name = reference.rpartition(":")
    file = Path(filename)
    if not (file.is_file() and function_name):
        raise UserError(
            f"Cannot find {reference}.\nName an existing file and a function, as in net.py:load."
        )
    scope = _ImportScope(file.resolve().parent)
    with scope.activate_imports(), redirect_stdout(sys.stderr):
        namespace = runpy.run_path(str(file))
        network = namespace[function_name]() if function_name in namespace else None
    if not isinstance(network, nn.Module):
        raise UserError(
            f"{file} needs a function '{function_name}' that returns a torch.nn.Module."
        )
    # `deepcopy` shares a lambda, whereas a bound method would make it copy the imported modules.
    return ImportScopedModule(network, lambda: scope.activate_imports())


def build_module_spec(name: str, network: nn.Module, options: LoadOptions) -> ModelSpec:
    """Return the spec of a torchvision detector, or else of a classifier.

    A classifier's module declares no input size or normalisation, so these come from `options`.
    """
    unwrapped_network = network.network if isinstance(network, ImportScopedModule) else network
    if torchvision.is_detector(unwrapped_network):
        return _build_detector_spec(name, unwrapped_network, options)
    size = options.input_size or options.default_input_size or DEFAULT_INPUT_SIZE
    normalization = options.override_normalization(Normalization(*NORMALIZATION_PRESETS["none"]))

    def build_network() -> nn.Module:
        layout = InputLayout(channels=_infer_channel_count(network, size))
        return InputAdapter(network, normalization, layout)

    return ModelSpec(
        name=name,
        kind="code",
        preprocessing=Preprocessing(size, size),
        classes=None,
        build_network=build_network,
        statistics=options.statistics,
    )


def _build_detector_spec(name: str, network: nn.Module, options: LoadOptions) -> ModelSpec:
    if options.statistics or options.bgr:
        raise UserError(
            f"{name} is a torchvision detector, which normalises its input itself.\n"
            f"Omit {format_option('normalize')} and {format_option('bgr')}."
        )
    default_threshold, default_nms_iou = torchvision.get_thresholds(network)
    threshold = options.threshold or default_threshold
    nms_iou = options.nms_iou or default_nms_iou
    return ModelSpec(
        name=name,
        kind="code",
        preprocessing=torchvision.infer_preprocessing(network, options.input_size),
        classes=None,
        build_network=partial(torchvision.TorchvisionDetector, network, threshold, nms_iou),
        task="detect",
        threshold=threshold,
        nms_iou=nms_iou,
    )


def _infer_channel_count(network: nn.Module, size: Size) -> int:
    """Return 1 if the first convolution has one input channel and an RGB input fails, else 3."""
    kernel_shapes = [weight.shape for weight in network.parameters() if weight.ndim == 4]
    if not kernel_shapes or kernel_shapes[0][1] != 1:
        return 3
    width, height = size
    try:
        create_frozen_copy(network, torch.device("cpu"))(torch.zeros(1, 3, height, width))
    except RuntimeError:
        return 1
    return 3


class _ImportScope:
    """The `sys.path` entries and local modules of one user directory.

    Two models' directories may each have an `arch.py`, so neither can stay in `sys.modules`.
    """

    def __init__(self, directory: Path) -> None:
        self._search_paths = [str(directory)]
        self._local_names = {entry.stem for entry in directory.iterdir()}
        self._local_modules: dict[str, ModuleType] = {}

    @contextmanager
    def activate_imports(self) -> Iterator[None]:
        """Install this scope's modules and search paths, and remove them again on exit."""
        colliding_names = [
            name for name in sys.modules if name.partition(".")[0] in self._local_names
        ]
        shadowed_modules = {
            name: sys.modules.pop(name) for name in colliding_names if _is_user_module(name)
        }
        original_names = set(sys.modules)
        original_path = sys.path.copy()
        original_dont_write_bytecode = sys.dont_write_bytecode

        sys.modules.update(self._local_modules)
        sys.path[:] = [*self._search_paths, *original_path]
        # Cached bytecode would mask a source edit that is made within the same second.
        sys.dont_write_bytecode = True
        try:
            yield
        finally:
            imported_names = [
                name for name in sys.modules.keys() - original_names if _is_user_module(name)
            ]
            self._local_modules = {name: sys.modules.pop(name) for name in imported_names}
            # The user's code may have extended `sys.path`, and may import from there in `forward`.
            known_paths = (*original_path, *self._search_paths)
            self._search_paths += [path for path in sys.path if path not in known_paths]
            sys.path[:] = original_path
            sys.dont_write_bytecode = original_dont_write_bytecode
            sys.modules.update(shadowed_modules)


class ImportScopedModule(nn.Module):
    """Runs `network` inside the import scope in which it was created."""

    def __init__(
        self, network: nn.Module, activate_imports: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__()
        self.network = network
        self.activate_imports = activate_imports

    def forward(self, images: Tensor) -> Any:
        with self.activate_imports():
            return self.network(images)


def _is_user_module(name: str) -> bool:
    """Return whether `sys.modules[name]` was imported from outside `LIBRARY_DIRECTORIES`."""
    attributes = getattr(sys.modules[name], "__dict__", {})
    is_namespace_package = "__file__" in attributes and not attributes["__file__"]
    if is_namespace_package:
        location = next(iter(attributes.get("__path__", ())), None)
    else:
        location = attributes.get("__file__")
    if not location:
        return False
    return Path(str(location)).is_absolute() and not str(location).startswith(LIBRARY_DIRECTORIES)
