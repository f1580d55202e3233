"""Image operations on arrays, tensors and PIL images, with no file access."""
