"""Worker services for ONNX Runtime."""
