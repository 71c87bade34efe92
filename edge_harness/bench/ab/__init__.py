"""Compare the speed of two sides, A and B, with short measurements in random order."""
