"""Select the tests of each case, and turn their results into records."""
