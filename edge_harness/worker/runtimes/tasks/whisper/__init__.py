"""Whisper: its pre-processing, its decoding loop, its graphs and its reference."""
