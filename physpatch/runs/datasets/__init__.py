"""Labelled datasets: reading them, universal patches, and scoring a patch on them."""
