"""The entries for models and other networks in an output directory's manifest."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from physpatch.io.files import PathLike, compute_file_digest
from physpatch.io.fingerprints import compute_fingerprint
from physpatch.io.model_paths import LOCAL_DIR_PREFIX
from physpatch.io.output_directory import SIGNATURES_KEY
from physpatch.io.source_files import compute_script_digests
from physpatch.models.ensemble import Ensemble
from physpatch.models.loaders.python_file import is_function_reference
from physpatch.units import parse_input_size, parse_normalization

# Every other key of `ModelOptions` gets a separate entry, including any that is added later.
# `device` changes only rounding, and differs between the processes of one launch.
OPTIONS_WITHOUT_ENTRY = {"model", "weights", "surrogate", "defence", "device"}
# Each parser maps the equivalent spellings of an option to one value. None means the default.
OPTION_PARSERS: dict[str, Callable[[Any], object]] = {
    "input_size": parse_input_size,
    "normalize": parse_normalization,
    "bgr": lambda value: value or None,
    "multi_label": lambda value: value or None,
}
NETWORK_FILE_SUFFIXES = {".json", ".safetensors", ".bin", ".pth", ".pt", ".tar"}


def build_model_manifest(model: Ensemble) -> dict[str, object]:
    """Return every property of `model` that must be unchanged for a job to resume.

    No entry depends on the working directory or on where a file is stored.
    """
    surrogates = [surrogate for member in model.members for surrogate in member.surrogates]
    manifest: dict[str, object] = {
        "models": [
            *(member.fingerprint for member in model.members),
            *_iter_script_digests(model.options.get("model")),
        ],
        "surrogate": [
            *(surrogate.fingerprint for surrogate in surrogates),
            *_iter_script_digests(model.options.get("surrogate")),
        ],
        SIGNATURES_KEY: [
            value for member in (*model.members, *surrogates) for value in member.signature
        ],
        "threshold": model.threshold,
    }
    for name, value in model.options.items():
        if value is not None and name in OPTION_PARSERS:
            value = OPTION_PARSERS[name](value)
        if value is not None and name not in OPTIONS_WITHOUT_ENTRY:
            manifest[f"--{name.replace('_', '-')}"] = compute_fingerprint(value)
    return manifest


def compute_network_fingerprint(name: PathLike) -> str:
    """Return the fingerprint of a `prior` or `features` network, without loading it.

    A local file or directory is identified by its content, and any other network by its name.
    """
    path = Path(str(name).removeprefix(LOCAL_DIR_PREFIX))
    # Unlike `Path`, `os.path` does not raise for a name that is not a valid path.
    if os.path.isfile(path):  # noqa: PTH113
        return compute_file_digest(path)
    if not os.path.isdir(path):  # noqa: PTH112
        return str(name)
    files = [file for pattern in ("*", "unet/*", "scheduler/*") for file in path.glob(pattern)]
    entries = [
        (file.relative_to(path).as_posix().encode(errors="replace"), compute_file_digest(file))
        for file in sorted(files)
        if file.suffix in NETWORK_FILE_SUFFIXES and not file.name.startswith(".")
    ]
    return compute_fingerprint(*entries)


def _iter_script_digests(option: object) -> Iterator[str]:
    """Yield the digests of each `file.py:function` in `option` and of its local imports."""
    for value in option if isinstance(option, list | tuple) else [option]:
        if isinstance(value, str | os.PathLike) and is_function_reference(str(value)):
            file = Path(str(value).rpartition(":")[0])
            if file.is_file():  # The working directory may have changed since `load_model`.
                yield from compute_script_digests(file)
