"""Read a server's event stream, and time its tokens."""
