"""Digital attacks on datasets: reading inputs, saving outputs and scoring the saved files."""
