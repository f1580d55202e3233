"""Cache-first loading from the Hugging Face hub.

Without a network connection, the hub's client retries each file for half a minute. These functions
therefore use the local cache whenever they can, and otherwise test the connection first.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from physpatch.errors import UserError
from physpatch.rng import preserve_rng_state

LOAD_HINT = "Check the name, and the network connection if the model is not downloaded yet."

HUB_ID_PATTERN = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
MODEL_FILE_SUFFIXES = {
    ".bin",
    ".ckpt",
    ".h5",
    ".keras",
    ".onnx",
    ".pt",
    ".pt2",
    ".pth",
    ".safetensors",
}

ResultT = TypeVar("ResultT")


def validate_hub_name(name: str) -> None:
    """Raise a `UserError` unless `name` is a directory or a plausible hub id.

    A mistyped local path must not be sent to the hub.
    """
    path = Path(name)
    if path.is_dir():
        return
    hint = "Check the path, or use a hub id."
    if path.exists():
        raise UserError(f"{name} is a file, not a model directory.\n{hint}")
    has_local_parent = len(path.parts) > 1 and path.parent.is_dir()
    if has_local_parent or path.suffix in MODEL_FILE_SUFFIXES or not HUB_ID_PATTERN.fullmatch(name):
        raise UserError(f"{name} does not exist.\n{hint}")


def get_source_kind(name: str) -> Literal["hub", "folder"]:
    """Return the `kind` that a run stores for a local directory or a hub id."""
    return "folder" if Path(name).is_dir() else "hub"


def read_model_config(name: str) -> dict[str, Any] | None:
    """Return the `config.json` of a directory or an `owner/repository` id, and otherwise None."""
    validate_hub_name(name)
    if Path(name).is_dir():
        config_file = Path(name, "config.json")
    elif "/" in name:
        config_file = _resolve_file(name, ["config.json"])
    else:
        return None
    return dict(json.loads(config_file.read_bytes()))


def load_cache_first(load: Callable[..., ResultT], name: str, **options: Any) -> ResultT:
    """Call `load` on a directory, or on a repository's cached snapshot, or else on its hub id.

    Args:
        load: Takes a name and `local_files_only`, like `from_pretrained`. It receives the
            snapshot's path because, for a hub id, huggingface_hub and transformers send requests
            even with `local_files_only=True`.
        name: A local directory or a hub id.
        options: Further keywords for `load`.
    """
    if Path(name).is_dir():
        return load(name, **options, local_files_only=True)
    if config_file := _find_cached_file(name, ["config.json", "model_index.json"]):
        # `load` raises an OSError if the snapshot is incomplete.
        with suppress(OSError):
            return load(str(config_file.parent), **options, local_files_only=True)
    _check_hub_connection(name)
    return load(name, **options, local_files_only=False)


@preserve_rng_state()
def load_timm_network(name: str, **options: Any) -> Any:
    """Create a pretrained timm model from a name, `hf-hub:ID` or `local-dir:PATH`.

    timm has no `local_files_only` and revalidates each cached file with a request, so its files
    are resolved here and passed to it as local paths.
    """
    import timm

    source, identifier = timm.models.parse_model_name(name)
    overlay: dict[str, Any] = {}
    if source == "hf-hub":
        config_file = _resolve_file(identifier, ["config.json"])
        config = json.loads(config_file.read_bytes()).get("pretrained_cfg", {})
        weights_file = _resolve_timm_weights(identifier, config.get("hf_hub_filename"))
        name = f"local-dir:{config_file.parent}"
        overlay = {"file": str(weights_file.parent)}
    elif source is None and timm.is_model(name):
        config = timm.models.get_pretrained_cfg(name)
        if config and config.hf_hub_id:
            weights_file = _resolve_timm_weights(config.hf_hub_id, config.hf_hub_filename)
            # Any other truthy `custom_load` describes the file at `config.url`, not the hub's.
            overlay = {"file": str(weights_file), "custom_load": config.custom_load == "hf"}
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)


def _resolve_timm_weights(hub_id: str, filename: str | None) -> Path:
    """Return the cached weights file, downloading it if necessary. Safetensors has priority."""
    filename = filename or "pytorch_model.bin"
    filenames = [
        filename.replace("pytorch_model.bin", "model.safetensors"),
        filename.replace(".bin", ".safetensors"),
        filename,
    ]
    return _resolve_file(hub_id, filenames)


def _resolve_file(hub_id: str, filenames: Sequence[str]) -> Path:
    """Return the first of `filenames` that is cached, or else download the first that exists."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if cached_file := _find_cached_file(hub_id, filenames):
        return cached_file
    repository, _, revision = hub_id.partition("@")
    _check_hub_connection(repository)
    *preferred_names, fallback_name = dict.fromkeys(filenames)
    for filename in preferred_names:
        with suppress(RemoteEntryNotFoundError):
            return Path(hf_hub_download(repository, filename, revision=revision or None))
    return Path(hf_hub_download(repository, fallback_name, revision=revision or None))


def _find_cached_file(hub_id: str, filenames: Sequence[str]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = hub_id.partition("@")
    for filename in filenames:
        cached_path = try_to_load_from_cache(repository, filename, revision=revision or None)
        if isinstance(cached_path, str):
            return Path(cached_path)
    return None


def _check_hub_connection(repository: str) -> None:
    """Raise immediately if the hub is unreachable, whereas a download would retry."""
    from huggingface_hub import get_session, hf_hub_url

    get_session().head(hf_hub_url(repository, "config.json"))
