"""Diffusion priors and SDEdit. Input and output images are in [0, 1]."""
