"""Compare runs, to find regressions."""
