"""Model formats that physpatch cannot run. Each is rejected with a command for ONNX export."""

import re
import shlex
import zipfile
from dataclasses import dataclass
from pathlib import Path

from physpatch.errors import UserError
from physpatch.models.loaders.options import LoadOptions


@dataclass(frozen=True)
class UnsupportedFormat:
    """A format's description, and an export command with `{source}` and `{target}` paths."""

    description: str
    export_command: str


KERAS_FORMAT = UnsupportedFormat(
    "a Keras model",
    'python -c "import keras, sys; keras.saving.load_model(sys.argv[1])'
    ".export(sys.argv[2], format='onnx')\" {source} {target}",
)
SAVED_MODEL_FORMAT = UnsupportedFormat(
    "a TensorFlow SavedModel", "python -m tf2onnx.convert --saved-model {source} --output {target}"
)
FORMATS_BY_SUFFIX = {
    ".tflite": UnsupportedFormat(
        "a TFLite model", "python -m tf2onnx.convert --tflite {source} --output {target}"
    ),
    ".keras": KERAS_FORMAT,
    ".h5": KERAS_FORMAT,
    ".hdf5": KERAS_FORMAT,
    ".mlmodel": UnsupportedFormat(
        "a Core ML model",
        'python -c "import coremltools, onnxmltools as o, sys; o.utils.save_model('
        'o.convert_coreml(coremltools.utils.load_spec(sys.argv[1])), sys.argv[2])" '
        "{source} {target}",
    ),
    ".mlpackage": UnsupportedFormat(
        "a Core ML package, which has no converter",
        "torch.onnx.export(source_network, (example_input,), 'model.onnx')",
    ),
    ".xml": UnsupportedFormat("an OpenVINO model", "openvino2onnx {source}"),
}
# The keys match module names in a checkpoint's pickle, which is searched but never unpickled.
FORMATS_BY_PICKLED_MODULE = {
    rb"ultralytics\.nn\.": UnsupportedFormat(
        "an Ultralytics checkpoint", "yolo export model={source} format=onnx"
    ),
    rb"models\.yolo\b": UnsupportedFormat(
        "a YOLOv5 checkpoint", "python yolov5/export.py --weights {source} --include onnx"
    ),
}


def reject_unsupported_format(name: str, options: LoadOptions) -> None:
    """Raise a `UserError` if `name` or `options.weights` is a path in an unsupported format."""
    paths = [Path(name), options.weights] if options.weights else [Path(name)]
    for path in paths:
        path = _find_openvino_graph(path) or path
        model_format = _identify_format(path) if path.exists() else None
        if model_format is None:
            continue
        command = model_format.export_command.format(
            source=shlex.quote(str(path)), target=shlex.quote(str(path.with_suffix(".onnx")))
        )
        raise UserError(
            f"{path.name} is not ONNX but {model_format.description}. "
            f"To export ONNX, run: {command}"
        )


def _find_openvino_graph(path: Path) -> Path | None:
    """Return the `.xml` file of an `.xml` and `.bin` pair, if `path` is a directory with one."""
    if not path.is_dir() or (path / "config.json").exists():
        return None
    return next((file for file in path.glob("*.xml") if file.with_suffix(".bin").exists()), None)


def _identify_format(path: Path) -> UnsupportedFormat | None:
    suffix = path.suffix.lower()
    if suffix in FORMATS_BY_SUFFIX:
        return FORMATS_BY_SUFFIX[suffix]
    if (path / "saved_model.pb").exists():
        return SAVED_MODEL_FORMAT
    if suffix != ".pt" or not zipfile.is_zipfile(path):
        return None
    pickle_bytes = _read_checkpoint_pickle(path)
    for pattern, model_format in FORMATS_BY_PICKLED_MODULE.items():
        if re.search(pattern, pickle_bytes):
            return model_format
    return None


def _read_checkpoint_pickle(file: Path) -> bytes:
    """Return the `data.pkl` of a `torch.save` archive, or no bytes for TorchScript."""
    with zipfile.ZipFile(file) as archive:
        members = {Path(member).name: member for member in archive.namelist()}
        if "data.pkl" not in members or "constants.pkl" in members:
            return b""
        return archive.read(members["data.pkl"])
