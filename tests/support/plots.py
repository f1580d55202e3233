"""A stub for the plots of a run's report, which take over a second to draw."""


def disable_run_plots(monkeypatch):
    """Make `optimize` write its report without the sweep and history plots."""
    monkeypatch.setattr("physpatch.runs.save.plot_sweeps", lambda run: {})
    monkeypatch.setattr("physpatch.runs.save.plot_history", lambda run: {})
