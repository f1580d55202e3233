"""Adversarial patch optimisation and scoring, on tensors only."""
