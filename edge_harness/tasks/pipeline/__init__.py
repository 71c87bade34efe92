"""A chain of models, each on its own route, that is planned, accepted and measured as one case."""
