"""The only code that imports a runtime."""
