"""Object detectors: the shared model and preprocessing, and one module for each family."""
