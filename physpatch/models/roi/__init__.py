"""Approximate forward passes that compute only a region of interest (ROI) around the patch."""
