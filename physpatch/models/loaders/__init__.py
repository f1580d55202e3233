"""One loader for each model format. Each returns a `ModelSpec` that builds the network."""
