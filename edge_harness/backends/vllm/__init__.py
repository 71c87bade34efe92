"""The vLLM backend, which runs vLLM's own engine inside a worker."""
