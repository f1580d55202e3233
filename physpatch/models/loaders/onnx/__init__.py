"""ONNX models: ONNX Runtime computes predictions, and a PyTorch conversion gives gradients."""
