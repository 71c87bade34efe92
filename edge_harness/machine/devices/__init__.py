"""Device discovery, with one module for each source of information."""
