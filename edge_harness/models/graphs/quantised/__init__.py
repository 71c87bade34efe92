"""Remove the rounding from a quantised graph, so that any remaining error shows a fault."""
