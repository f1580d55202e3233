"""`torch.export` programs and TorchScript archives. Loading either can execute code."""

import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.export.passes import move_to_device_pass

from physpatch.errors import UserError, format_option, wrap_errors
from physpatch.models.base import ModelSpec
from physpatch.models.loaders.options import LoadOptions
from physpatch.models.preprocessing import InputAdapter, InputLayout


def resolve_spec(name: str, options: LoadOptions) -> ModelSpec | None:
    """Return the spec of an exported classifier, or None if `name` is not a file."""
    file = Path(name)
    if not file.is_file():
        return None
    member_names = _list_archive_members(file)
    is_torchscript = "constants.pkl" in member_names
    is_exported_program = "archive_format" in member_names or file.suffix == ".pt2"
    if not (is_torchscript or is_exported_program):
        raise UserError(
            f"{file.name} is not ONNX, .pt2 or TorchScript.\n"
            f"If it is a checkpoint, pass it as {format_option('weights')} and name its "
            f"architecture, as in {format_option('model', 'resnet18')}."
        )
    with wrap_errors(f"Cannot load {file}", f"Export it again with torch {torch.__version__}."):
        if is_torchscript:
            is_traced = "traced_inputs.pkl" in member_names
            network, layout = _load_torchscript(file, options.device, is_traced=is_traced)
        else:
            network, layout = _load_exported_program(file, options.device)

    preprocessing = options.resolve_file_preprocessing(file, layout)
    normalization = options.resolve_file_normalization(file, layout)
    adapted_network = InputAdapter(network, normalization, layout)
    build_differentiable = None
    if is_torchscript and not layout.dtype.is_floating_point:
        # BPDA cannot intercept integer operations inside TorchScript, so the differentiable copy
        # receives float32.
        float_layout = replace(layout, dtype=torch.float32)
        build_differentiable = partial(InputAdapter, network, normalization, float_layout)
    return ModelSpec(
        name=file.name,
        kind="code",
        preprocessing=preprocessing,
        classes=None,
        build_network=lambda: adapted_network,
        statistics=normalization.statistics,
        weights_file=file,
        build_differentiable=build_differentiable,
    )


def _list_archive_members(file: Path) -> list[str]:
    """Return the base names in a ZIP archive, or an empty list for any other file."""
    if not zipfile.is_zipfile(file):
        return []
    with zipfile.ZipFile(file) as archive:
        return [Path(member).name for member in archive.namelist()]


def _load_torchscript(file: Path, device: str, *, is_traced: bool) -> tuple[nn.Module, InputLayout]:
    """Return the module and its input layout, which only a traced module records."""
    network = torch.jit.load(file, device, _restore_shapes=is_traced)
    # The graph's input 0 is `self`.
    input_type = list(network.graph.inputs())[1].type()
    if not (is_traced and input_type.sizes()):
        return network, InputLayout()
    layout = InputLayout.from_shape(file, input_type.sizes(), input_type.dtype())
    return network, layout.with_dynamic_batch()


def _load_exported_program(file: Path, device: str) -> tuple[nn.Module, InputLayout]:
    with file.open("rb") as stream:
        program = move_to_device_pass(torch.export.load(stream), device)
    network = program.module()
    # `torch.export` overrides these methods to raise, because the mode was fixed at export.
    del network.train, network.eval
    input_name = program.graph_signature.user_inputs[0]
    example = next(node for node in program.graph.nodes if node.name == input_name).meta["val"]
    return network, InputLayout.from_shape(file, example.shape, example.dtype)
