"""The measurements behind a pipeline's criteria."""
