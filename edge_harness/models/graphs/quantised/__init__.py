"""Take the rounding out of a quantised graph, so that whatever error remains is damage."""
