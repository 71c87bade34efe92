"""Turn a quantised model back into a checkpoint, and compare its tensors with the source's."""
