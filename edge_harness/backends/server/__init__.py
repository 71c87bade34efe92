"""The backend for an OpenAI-compatible server."""
