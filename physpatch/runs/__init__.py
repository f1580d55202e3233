"""Run directories: their inputs, creation and loading."""
