"""ONNX and PyTorch graph files, read without a runtime."""
