"""The attack objective and the output decoder for each task."""
