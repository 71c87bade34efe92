"""The PyTorch backend: transformers for text, and exported programs for graphs."""
