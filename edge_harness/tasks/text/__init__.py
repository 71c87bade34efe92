"""The text generation task."""
