"""The task for a bare graph, which takes and returns tensors."""
