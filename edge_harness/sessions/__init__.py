"""The interfaces of a loaded model, and their implementation on a worker process."""
