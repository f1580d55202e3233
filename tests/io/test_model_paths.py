"""Model paths as a run records them."""

import pytest

from physpatch.io.model_paths import to_portable_path


@pytest.mark.parametrize("prefix", ["", "local-dir:"])
def test_path_outside_project_is_reduced_to_base_name(tmp_path, prefix):
    external_model = tmp_path / "media/someone/USB/net"
    project_model = tmp_path / "project/models/net"
    run_directory = tmp_path / "project/runs/a"
    external_model.mkdir(parents=True)
    project_model.mkdir(parents=True)
    assert to_portable_path(f"{prefix}{external_model}", run_directory) == f"{prefix}net"
    assert to_portable_path(f"{prefix}{project_model}", run_directory) == (
        f"{prefix}../../models/net"
    )
