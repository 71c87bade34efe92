"""The task whose model turns a text into a vector."""
