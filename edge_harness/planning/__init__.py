"""Estimate the memory that a model needs, check that it fits, and reserve it."""
