"""Find the Python interpreter for a route, and check that it has the runtime."""
