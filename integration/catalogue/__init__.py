"""Realistic faults, each paired with an honest control. docs/faults.md gives the share caught."""
