"""Fitting a printer profile to photos of the colour chart."""
