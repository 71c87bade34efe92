"""Find the nodes that make a graph's outputs wrong. docs/diagnose.md explains the method."""
