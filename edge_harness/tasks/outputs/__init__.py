"""Compare a graph's outputs with a reference's. docs/graphs.md explains the bounds."""

from .bounds import least_snr_db
from .check import OutputCheck, badness, check_outputs, worst_checks

__all__ = ["OutputCheck", "badness", "check_outputs", "least_snr_db", "worst_checks"]
