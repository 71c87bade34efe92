"""Pass a request through the loaded stages."""
