"""The worker code of the built-in tasks.

A task's file is imported by the route's interpreter, the processor's and the reference's. Each has
other packages, so the file imports PyTorch and transformers only where it uses them.
"""
