"""GGUF models on llama.cpp, through a llama-server that the harness starts."""
