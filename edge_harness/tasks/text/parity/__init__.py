"""Compare generated tokens with those of the plain runtime and of the source model."""
