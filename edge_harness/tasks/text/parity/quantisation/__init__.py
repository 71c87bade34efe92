"""Measure what quantisation costs, and separate that from faults of the export and the runtime."""
