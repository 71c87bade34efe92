"""Start a worker, communicate with it, and stop it."""
