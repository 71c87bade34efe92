"""Worker services for vLLM."""
