"""Models and graphs on disk or on the hub, read without a runtime."""
