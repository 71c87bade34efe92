"""Compare a graph's outputs with a reference's. docs/graphs.md explains the bounds."""

from .bounds import least_snr_db
from .check import OutputCheck, check_outputs

__all__ = ["OutputCheck", "check_outputs", "least_snr_db"]
