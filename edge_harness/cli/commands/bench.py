"""`edge-harness bench`"""

import argparse

from ...routes.table import Config
from ..result import Result
from .accept import run_and_report


def bench(config: Config, _: argparse.Namespace) -> Result:
    return run_and_report("benchmark", config)
