"""The code of the worker process, which runs uninstalled in the route's own interpreter.

This package imports only the standard library, numpy and a runtime, and works on Python 3.10.
"""
