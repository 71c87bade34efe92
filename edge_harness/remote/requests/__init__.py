"""What the laptop does when the harness on a board asks. machine/laptop.py is the other end."""
