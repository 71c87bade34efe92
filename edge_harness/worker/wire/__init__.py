"""The protocol between the controller and a worker. Both processes import this package."""
