import pytest

from physpatch import UserError
from physpatch.io.files import require_empty_directory, write_atomically


def test_write_atomically_never_replaces_existing_file(tmp_path):
    write_atomically(tmp_path / "a.txt", "original")
    with pytest.raises(UserError, match="already exists"):
        write_atomically(tmp_path / "a.txt", "replacement")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.txt": "original"}


def test_require_empty_directory_rejects_nonempty_directory_and_file_parent(tmp_path):
    (tmp_path / "a.txt").write_text("original")
    with pytest.raises(UserError, match="is not empty"):
        require_empty_directory(tmp_path)
    with pytest.raises(UserError, match="not a writable directory"):
        require_empty_directory(tmp_path / "a.txt" / "child")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.txt": "original"}
