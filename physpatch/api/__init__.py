"""The commands as functions: each validates its input, runs, and writes its files."""
