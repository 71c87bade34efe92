"""One folder for each kind of model, with the measurements behind its criteria."""
