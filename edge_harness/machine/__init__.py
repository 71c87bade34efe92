"""This machine's devices, memory and processes."""
