"""Static resolution of the local Python files that a user's file imports."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from physpatch.io.files import compute_file_digest


def compute_module_digests(directory: Path, module_names: Iterable[str]) -> list[str]:
    """Return the SHA-256 of each named module in `directory` and of its transitive local imports.

    Imports inside functions are included. Modules that are not in `directory` are ignored.
    """
    pending_files = [file for name in module_names for file in _resolve_module(directory, name)]
    return _hash_with_imports(directory, pending_files)


def compute_script_digests(file: Path) -> list[str]:
    """Return the SHA-256 of `file` and of its transitive local imports."""
    return _hash_with_imports(file.resolve().parent, [file.resolve()])


def _hash_with_imports(directory: Path, pending_files: list[Path]) -> list[str]:
    digests: dict[Path, str] = {}
    while pending_files:
        file = pending_files.pop()
        if file not in digests:
            digests[file] = compute_file_digest(file)
            pending_files.extend(_find_imported_files(directory, file))
    return list(digests.values())


def _find_imported_files(directory: Path, file: Path) -> Iterator[Path]:
    """Yield the local files that `file` imports. Absolute imports are resolved in `directory`."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # A module that cannot be executed imports nothing.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _resolve_module(directory, alias.name)
        elif isinstance(node, ast.ImportFrom):
            package_root = file.parents[node.level - 1] if node.level else directory
            for alias in node.names:
                yield from _resolve_module(package_root, f"{node.module or ''}.{alias.name}")


def _resolve_module(directory: Path, dotted_name: str) -> Iterator[Path]:
    """Yield the files that importing `dotted_name` executes, parent packages included."""
    for part in filter(None, dotted_name.split(".")):
        candidates = directory / f"{part}.py", directory / part / "__init__.py"
        yield from filter(Path.is_file, candidates)
        directory /= part
