"""Piper voices: the phonemiser, and the code around a voice's graph."""
