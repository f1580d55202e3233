"""Classifiers and detectors: loading, preprocessing, inference and gradients."""
