"""The benchmarks behind docs/benchmarks.md. They use only the public API of physpatch."""
