"""The kinds of load that the gate watches."""
