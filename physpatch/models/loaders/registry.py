"""The supported model formats, in order of precedence."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.io.files import PathLike
from physpatch.io.hub import LOAD_HINT
from physpatch.models.base import ModelSpec
from physpatch.models.loaders import (
    python_file,
    timm,
    torch_export,
    transformers,
    unsupported,
    weights,
)
from physpatch.models.loaders.onnx import loader as onnx_loader
from physpatch.models.loaders.options import LoadOptions

# A loader returns None for a name that is not in its format.
LOADERS: list[Callable[[str, LoadOptions], ModelSpec | None]] = [
    python_file.resolve_spec,
    unsupported.reject_unsupported_format,
    onnx_loader.resolve_spec,
    torch_export.resolve_spec,
    weights.resolve_spec,
    timm.resolve_spec,
    transformers.resolve_spec,
]


def resolve_model_spec(model: PathLike | nn.Module, options: LoadOptions) -> ModelSpec:
    """Return the spec from the first loader that recognises `model`.

    Args:
        model: A module, a timm name, a hub id, a file, a directory, or `file.py:function`.
        options: The user's overrides of the model's settings.
    """
    if isinstance(model, nn.Module):
        return python_file.build_module_spec(type(model).__name__, model, options)
    for resolve_spec in LOADERS:
        with wrap_errors(f"Cannot load the model '{model}'", LOAD_HINT):
            if spec := resolve_spec(str(model), options):
                return spec
    raise UserError(
        f"There is no pretrained model, file or directory called '{model}'.\n"
        f"Set {format_option('model')} to a timm name, a Hugging Face id, a model file or "
        "directory, or file.py:function."
    )


def may_contain_code(name: str) -> bool:
    """Return whether loading `name` can execute code, so that only the user may select it."""
    if python_file.is_function_reference(name):
        return True
    return Path(name).is_file() and not onnx_loader.is_onnx_path(name)
