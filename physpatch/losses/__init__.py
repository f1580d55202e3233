"""Differentiable perceptual and style losses."""
