"""Text generation in a worker, for any runtime."""
