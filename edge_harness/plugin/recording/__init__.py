"""Chooses the tests of each case, and turns their results into records."""
