"""Digital adversarial attacks on batches of image tensors."""
