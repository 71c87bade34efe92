"""The route table, and how to find out whether a route can run on this host."""
