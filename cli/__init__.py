"""The Typer commands, which import heavy modules lazily so that `--help` is fast."""
