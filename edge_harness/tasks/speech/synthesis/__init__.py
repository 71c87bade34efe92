"""Text to speech with Piper voices."""
