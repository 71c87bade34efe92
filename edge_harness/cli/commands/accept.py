"""`edge-harness accept`, `parity` and `bench`: the commands that run a built-in suite."""

import argparse
from dataclasses import replace
from typing import Any

from ...models.graphs.options import GraphOptions
from ...plugin.suite import run_suite
from ...results.record import Kind
from ...results.verdict import Verdict
from ...routes.table import Config
from ...tasks.task import Case
from ..result import Result


def accept(config: Config, _: argparse.Namespace) -> Result:
    return _run_and_report("criterion", config)


def bench(config: Config, _: argparse.Namespace) -> Result:
    GraphOptions.of(config.settings)  # Refuses several sizes for one dimension.
    return _run_and_report("benchmark", config)


def _run_and_report(kind: Kind, config: Config) -> Result:
    """Run the built-in criteria or benchmarks, and return each case's verdict."""
    run = run_suite(kind, config)
    results = run.scoreboard.results
    cases = [_describe(run.cases[key], it.verdict) for (key, _), it in results.items()]
    worst_last = sorted(cases, key=lambda case: list(Verdict).index(case["verdict"]))
    worst = {case["route"]: case["verdict"] for case in worst_last}
    return run.scoreboard.exit_status(), {
        "run_id": run.recorder.run_id,
        "verdicts": {case["route"]: worst[case["route"]] for case in cases},
        "cases": cases,
        "records": run.recorder.records,
    }


def parity(config: Config, arguments: argparse.Namespace) -> Result:
    config.warn_of_ignored(dict.fromkeys(("only", "min_placement"), "on the parity command"))
    scoped = {name: replace(each, only=("parity",)) for name, each in config.route_settings.items()}
    settings = replace(config.settings, only=("parity",))
    return accept(replace(config, settings=settings, route_settings=scoped), arguments)


def _describe(case: Case, verdict: Verdict) -> dict[str, Any]:
    return {
        "route": case.route.name,
        "model": case.route.settings.model,
        "task": case.task.name,
        "dtype": case.dtype,
        "verdict": verdict,
    }
