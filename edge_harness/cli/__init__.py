"""The `edge-harness` command: it parses arguments, calls the library and prints the result."""
