"""Training-time augmentation with adversarial patches."""
