"""The audit: the smallest successful patch for each object, and the CI gate."""
