"""`edge-harness accept` and `edge-harness parity`"""

import argparse
from dataclasses import replace

from ...plugin.suite import run_suite
from ...results.record import Kind
from ...routes.table import Config
from ..main import Result


def accept(config: Config, _: argparse.Namespace) -> Result:
    return run_and_report("criterion", config)


def run_and_report(kind: Kind, config: Config) -> Result:
    run = run_suite(kind, config)
    return run.exit_status(), {
        "run_id": run.recorder.run_id,
        "verdicts": {tally.route: tally.verdict for tally in run.tallies.values()},
        "records": run.recorder.records,
    }


def parity(config: Config, arguments: argparse.Namespace) -> Result:
    scoped = {name: replace(each, only=("parity",)) for name, each in config.route_settings.items()}
    return accept(replace(config, route_settings=scoped), arguments)
