"""Ollama, through its native API. Its OpenAI endpoint wraps every prompt in a chat template."""
