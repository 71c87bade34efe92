"""Worker services for PyTorch and transformers."""
