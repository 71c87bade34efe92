"""The clean window: wait for a quiet machine, and watch it during a measurement."""
