"""Low-cost runs, for tests of the run and audit logic that need many successful patches."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from physpatch.patch import methods
from physpatch.patch.config import OptimizerConfig, ScheduleConfig, ValidationConfig
from physpatch.patch.scoring import PatchScorer
from physpatch.runs import optimization, save

COARSE_CONFIG = OptimizerConfig(
    schedule=ScheduleConfig(min_steps=32, max_steps=44),
    validation=ValidationConfig(view_count=24),
)
COARSE_SIZE_SEARCH = {"probe_steps": 16, "probe_view_count": 16}
COARSE_VALIDATION_VIEWS = 48


@contextmanager
def use_coarse_runs():
    """Shorten every optimisation and size search, and omit the report's sweeps and plots."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(methods, "DEFAULT_CONFIG", COARSE_CONFIG)
        for name in "TARGETED_SEARCH", "UNTARGETED_SEARCH":
            search_config = replace(getattr(optimization, name), **COARSE_SIZE_SEARCH)
            monkeypatch.setattr(optimization, name, search_config)
        monkeypatch.setattr(optimization, "VALIDATION_VIEWS", COARSE_VALIDATION_VIEWS)
        monkeypatch.setattr(PatchScorer, "compute_sweeps", lambda _scorer: {})
        monkeypatch.setattr(PatchScorer, "compute_scale_sweep", lambda _scorer, _artwork: [])
        monkeypatch.setattr(save, "plot_history", lambda _run: {})
        yield
