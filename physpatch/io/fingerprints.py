"""Checksums and content hashes that are equal across processes and working directories."""

import dis
import hashlib
import logging
import math
import os
import re
import sysconfig
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, partial
from inspect import isbuiltin
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from physpatch.io.files import compute_file_digest, resolve_path
from physpatch.io.source_files import compute_module_digests
from physpatch.io.sources import InMemoryImage

SIGNATURE_RELATIVE_TOLERANCE = 1e-4
# A string that names such a file is hashed by its content, which code may read at run time.
DATA_SUFFIXES = {
    *(".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".onnx", ".npy", ".npz", ".pkl"),
    *(".json", ".yaml", ".yml", ".toml", ".txt", ".csv", ".png", ".jpg"),
}
SCALAR_TYPES = NoneType, int, float, complex, range, slice, Enum, np.generic, np.dtype, torch.dtype
IGNORED_TYPES = torch.device, logging.Logger, nn.UninitializedParameter, nn.UninitializedBuffer
IGNORED_MODULE_ATTRIBUTES = {"training", "_compiled_call_impl"}  # Neither changes a prediction.
# Nested instances of library classes may reference a whole runtime, so their depth is limited.
MAX_LIBRARY_DEPTH = 4
PACKAGE_DIRECTORY = str(Path(__file__).parents[1]) + os.sep


def compute_checksum(*values: object) -> int:
    """Return a CRC-32 of `values`: of the content of tensors and images, and otherwise of `repr`.

    A finished audit stores these values and is compared by them, so they must never change.
    """
    checksum = 0
    for value in values:
        if isinstance(value, Tensor):
            content = value.dequantize().cpu().numpy().tobytes()
        elif isinstance(value, Image.Image):
            content = value.tobytes()
        elif isinstance(value, bytes):
            content = value
        else:
            content = repr(value).encode()
        checksum = zlib.crc32(content, checksum)
    return checksum


def is_same_signature(first: Sequence[float], second: Sequence[float]) -> bool:
    """Return whether two models' signatures are equal, up to another processor's rounding error."""
    if len(first) != len(second):
        return False
    return math.dist(first, second) <= SIGNATURE_RELATIVE_TOLERANCE * math.hypot(*first)


def compute_fingerprint(*values: object) -> str:
    """Return a SHA-256 of the content of `values`.

    It covers tensors, arrays, images, containers, and an object's class and attributes. For user
    code it also covers bytecode, closures, referenced globals and imported local files.

    A physpatch dataclass is hashed by its field values only, so renaming the class or a field does
    not change a fingerprint.
    """
    hasher = _ObjectHasher()
    hasher.update(values)
    return hasher.digest.hexdigest()


class _ObjectHasher:
    """Hashes an object graph, which may contain cycles and shared references."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        # Each id maps to its visit index and its object, which stays alive so that no id is reused.
        self._visited: dict[int, tuple[int, object]] = {}

    def update(self, root: object) -> None:
        """Hash `root` depth-first. The stack is explicit, to avoid Python's recursion limit."""
        stack = [(root, 0)]
        while stack:
            value, depth = stack.pop()
            if (content := _serialize_leaf(value)) is not None:
                self._write_field(content)
            elif id(value) in self._visited:
                self._write_field(f"reference {self._visited[id(value)][0]}".encode())
            else:
                # The compiler may intern equal constants, so their identity must not matter.
                if not isinstance(value, tuple | frozenset):
                    self._visited[id(value)] = len(self._visited), value
                if _is_library_instance(value):
                    depth += 1
                children = list(_iter_children(value)) if depth <= MAX_LIBRARY_DEPTH else []
                type_name = "dataclass" if _is_package_dataclass(value) else type(value).__name__
                self._write_field(f"{type_name} {len(children)}".encode())
                stack.extend((child, depth) for child in reversed(children))

    def _write_field(self, content: bytes) -> None:
        """Add `content` with a length prefix, so that field boundaries are unambiguous."""
        self.digest.update(len(content).to_bytes(8))
        self.digest.update(content)


def _serialize_leaf(value: object) -> bytes | None:
    """Return the bytes of a value that has no children, or None for any other value."""
    if isinstance(value, IGNORED_TYPES):
        return type(value).__name__.encode()
    if isinstance(value, SCALAR_TYPES):
        return repr(value).encode()
    if isinstance(value, str | PurePath):
        return _normalize_string(value).encode(errors="backslashreplace")
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, Tensor):
        tensor = (value.dequantize() if value.is_quantized else value).detach().to_dense().cpu()
        content = tensor.contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()
        return f"{tensor.dtype} {tuple(tensor.shape)}".encode() + content
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"{value.dtype} {value.shape}".encode() + value.tobytes()
    if isinstance(value, InMemoryImage):
        return _serialize_leaf(value.image)
    if isinstance(value, Image.Image):
        return f"{value.mode} {value.size}".encode() + value.tobytes()
    if isbuiltin(value):
        return value.__qualname__.encode()
    return None


def _normalize_string(value: str | PurePath) -> str:
    """Return a data file's digest, any other path's last component, or other text unchanged.

    The result does not depend on the working directory. Unlike `Path`'s methods, the `os.path`
    functions accept strings that are not valid paths.
    """
    is_data_path = isinstance(value, PurePath) or value.lower().endswith(tuple(DATA_SUFFIXES))
    if is_data_path and os.path.isfile(value):  # noqa: PTH113
        return f"file {compute_file_digest(Path(value))}"
    is_path = isinstance(value, PurePath) or (os.sep in value and os.path.exists(value))  # noqa: PTH110
    return f"path {resolve_path(value).name}" if is_path else f"text {value}"


def _iter_children(value: object) -> Iterator[object]:
    """Yield the objects that determine the content of `value`, in a deterministic order."""
    if isinstance(value, Mapping):
        for item in value.items():
            yield from item
    elif isinstance(value, list | tuple | np.ndarray):
        yield from value.flat if isinstance(value, np.ndarray) else value
    elif isinstance(value, set | frozenset):
        yield from sorted(map(compute_fingerprint, value))
    elif isinstance(value, torch.jit.ScriptModule):
        yield from _iter_script_children(value)
    elif isinstance(value, torch.fx.GraphModule):
        yield from (value.code, dict(value.state_dict()), dict(value.named_children()))
    elif isinstance(value, nn.Module):
        yield from _iter_module_children(value)
    elif isinstance(value, type):
        yield from _iter_class_children(value)
    elif isinstance(value, FunctionType):
        yield from _iter_function_children(value)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif _is_package_dataclass(value):  # Using the fields excludes cached properties.
        yield from (getattr(value, field.name) for field in fields(cast(Any, value)))
    elif isinstance(value, torch.ScriptObject):  # An example is a quantised layer's packed weights.
        yield value.__getstate__() if cast(Any, value)._has_method("__getstate__") else None
    elif isinstance(value, np.ufunc):
        yield value.__name__
    else:
        slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
        yield from (type(value), getattr(value, "__dict__", None))
        yield from (getattr(value, name, None) for name in slots if not name.startswith("__"))


def _iter_module_children(module: nn.Module) -> Iterator[object]:
    if "_orig_mod" in module._modules:  # The module is a `torch.compile` wrapper.
        yield module._modules["_orig_mod"]
        return
    yield type(module)
    for name, attribute in sorted(vars(module).items()):
        if name.endswith("_hooks") and isinstance(attribute, Mapping):
            yield from attribute.values()  # The keys come from a process-wide counter.
        elif name not in IGNORED_MODULE_ATTRIBUTES and "_hooks_" not in name:
            yield from (name, attribute)


def _iter_script_children(module: torch.jit.ScriptModule) -> Iterator[object]:
    yield dict(module.state_dict())
    for submodule in module.modules():
        if hasattr(submodule, "code"):
            code, constants = cast(Any, submodule).code_with_constants
            # The mangling index comes from a process-wide counter.
            yield re.sub(r"___torch_mangle_\d+\.", "", code)
            yield constants.const_mapping
            names = sorted(set(re.findall(r"self\.(\w+)", code)) - IGNORED_MODULE_ATTRIBUTES)
            attributes = (getattr(submodule, name, None) for name in names)
            yield [value for value in attributes if not callable(value)]


def _iter_class_children(cls: type) -> Iterator[object]:
    """Yield the members of each user-defined base class, and `forward` of each library one."""
    yield cls.__qualname__
    for base in cls.__mro__:
        members = vars(base)
        if _is_user_class(base):
            # The effect of `__init__` is in the instance's attributes.
            yield {
                name: value
                for name, value in members.items()
                if name == "__call__" or not name.startswith(("__", "_abc_"))
            }
        elif "forward" in members:
            yield members["forward"]


def _iter_function_children(function: FunctionType) -> Iterator[object]:
    code = function.__code__
    yield code.co_name
    if code.co_filename.startswith(PACKAGE_DIRECTORY):
        return  # The manifest already records physpatch's version.
    yield from (code, function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The closure variable is unbound.
            yield None
    if _is_user_file(code.co_filename):
        yield from _iter_code_dependencies(code, function.__globals__)


def _iter_code_dependencies(code: CodeType, namespace: Mapping[str, object]) -> Iterator[object]:
    """Yield the globals, imported local files and data files that user code refers to."""
    directory = resolve_path(code.co_filename).parent
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if instruction.opname == "LOAD_GLOBAL" and argument != "__file__":
            yield from _iter_referenced_values(namespace.get(argument), code.co_names)
        elif instruction.opname == "IMPORT_NAME":
            names = [f"{argument}.{name}" for name in code.co_names]
            yield compute_module_digests(directory, names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_dependencies(constant, namespace)
        elif isinstance(constant, str) and constant.endswith(tuple(DATA_SUFFIXES)):
            yield f"{directory}{os.sep}{constant}" if (directory / constant).exists() else None


def _iter_referenced_values(value: object, names: tuple[str, ...]) -> Iterator[object]:
    """Yield `value`, and if it is a user's module, those of its attributes that are in `names`."""
    yield value
    if isinstance(value, ModuleType) and _is_user_file(vars(value).get("__file__") or "<frozen>"):
        for name in filter(vars(value).__contains__, names):
            remaining_names = tuple(other for other in names if other != name)
            yield from _iter_referenced_values(vars(value)[name], remaining_names)


@cache  # It is called for every method of every class, and `sysconfig.get_path` is slow.
def _is_user_file(filename: str) -> bool:
    """Return whether `filename` is outside physpatch, the standard library and site-packages."""
    is_installed = {"site-packages", "dist-packages"} & set(PurePath(filename).parts)
    library_prefixes = sysconfig.get_path("stdlib"), PACKAGE_DIRECTORY, "<frozen"
    return not (is_installed or filename.startswith(library_prefixes))


def _is_user_class(cls: type) -> bool:
    """Return whether `cls` has a method from a user's file, or may be a user's data-only class."""
    methods = [value for value in vars(cls).values() if isinstance(value, FunctionType)]
    if methods:
        return any(_is_user_file(method.__code__.co_filename) for method in methods)
    return cls.__module__.partition(".")[0] not in ("builtins", "torch")


def _is_package_dataclass(value: object) -> bool:
    return is_dataclass(value) and type(value).__module__.startswith("physpatch.")


def _is_library_instance(value: object) -> bool:
    """Return whether `value` counts towards `MAX_LIBRARY_DEPTH`."""
    structural_types = nn.Module, type, Mapping, FunctionType, MethodType, ModuleType, partial
    if isinstance(value, structural_types) or not hasattr(value, "__dict__"):
        return False
    initializer = getattr(type(value).__init__, "__code__", None)
    return initializer is not None and not _is_user_file(initializer.co_filename)
