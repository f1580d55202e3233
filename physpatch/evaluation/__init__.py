"""Evaluation on real photos: patch localisation, measurement, scoring and failure diagnosis."""
