"""Tasks that hear or speak: `recognition/` for Whisper, and `synthesis/` for Piper voices."""
