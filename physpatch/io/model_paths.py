"""Storage of local model paths in a run, in a form that does not reveal the user's name."""

import os
from pathlib import Path

from physpatch.io.files import resolve_path

LOCAL_DIR_PREFIX = "local-dir:"  # timm marks a model directory with this prefix.
MAX_NEARBY_DEPTH = 2  # The maximum depth of a nearby model below the common ancestor.
MIN_ANCESTOR_PARTS = 3  # The root and its direct children, such as `/home`, are not projects.


def to_portable_path(name: str, run_directory: Path) -> str:
    """Return a hub name unchanged, and a local path in a form that contains no user name.

    The path is relative to `run_directory` if both are in the home directory or near each other.
    Otherwise it is relative to "~" if possible, or is reduced to its last component.
    """
    prefix, path_text = _split_prefix(name)
    # Unlike `Path.exists`, this returns False for a name that is not a valid path.
    if not os.path.exists(path_text):  # noqa: PTH110
        return name
    path = resolve_path(path_text)
    run_directory = resolve_path(run_directory)
    home = resolve_path(Path.home())
    if path.is_relative_to(home) and not run_directory.is_relative_to(home):
        return prefix + ("~" / path.relative_to(home)).as_posix()
    if path.is_relative_to(home) or _is_in_same_project(path, run_directory, home):
        return prefix + Path(os.path.relpath(path, run_directory)).as_posix()
    return prefix + path.name


def resolve_portable_path(name: str, run_directory: Path) -> str:
    """Invert `to_portable_path`: return an absolute path if it exists, and otherwise `name`."""
    prefix, path_text = _split_prefix(name)
    # Unlike `Path.expanduser`, this does not raise an error for an unknown user such as "~model".
    expanded_path = os.path.expanduser(path_text)  # noqa: PTH111
    path = Path(os.path.normpath(resolve_path(run_directory) / expanded_path))
    return f"{prefix}{path}" if path.exists() else name


def _split_prefix(name: str) -> tuple[str, str]:
    prefix = LOCAL_DIR_PREFIX if name.startswith(LOCAL_DIR_PREFIX) else ""
    return prefix, name.removeprefix(prefix)


def _is_in_same_project(path: Path, run_directory: Path, home: Path) -> bool:
    """Return whether the common ancestor of both paths is the working directory or near `path`."""
    common_ancestor = next(filter(run_directory.is_relative_to, (path, *path.parents)), None)
    if common_ancestor is None:  # They are on different Windows drives.
        return False
    if common_ancestor == Path.cwd() and not home.is_relative_to(common_ancestor):
        return True
    depth = len(path.relative_to(common_ancestor).parts)
    return len(common_ancestor.parts) >= MIN_ANCESTOR_PARTS and depth <= MAX_NEARBY_DEPTH
