"""Read, write and import the history file."""
