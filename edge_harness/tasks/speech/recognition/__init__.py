"""Automatic speech recognition with Whisper."""
