"""`edge-harness ab`"""

import argparse
import asyncio

from ...bench.ab.experiment import Experiment
from ...bench.ab.sides import parse_assignments
from ...errors import BadInput, ExitStatus
from ...plugin.measuring.ab import run_and_record
from ...plugin.recording.recorder import Recorder
from ...results.ab import AbComparison, AbResult
from ...results.history.writing import check_writable
from ...results.record import to_plain
from ...results.wording import change, counted, describe_workload, number, one_line
from ...routes.table import Config
from ...tables import print_table
from ..progress import showing_progress
from ..result import Result

_AGREEMENT = {True: "The outputs agree", False: "The outputs DIFFER", None: "Outputs not compared"}


def ab(config: Config, arguments: argparse.Namespace) -> Result:
    if not (arguments.a or arguments.b):
        raise BadInput(
            'Say how the sides differ, as in "edge-harness ab --a threads=2 --b threads=1".'
        )
    a, b = parse_assignments(arguments.a, "--a"), parse_assignments(arguments.b, "--b")
    check_writable(config.settings.history)
    recorder = Recorder()
    with showing_progress():
        experiment = Experiment(config, a, b, arguments.threshold, arguments.max_time)
        result = asyncio.run(run_and_record(experiment, recorder))
    _show(result)
    if recorder.failure:
        raise recorder.failure
    failing = ("regressed", "inconclusive") if arguments.strict else ("regressed",)
    status = ExitStatus.FAILED if result.verdict in failing else ExitStatus.PASSED
    return status, {**to_plain(result), "run_id": recorder.run_id, "records": recorder.records}


def _show(result: AbResult) -> None:
    print()
    print_table(
        [name, *map(one_line, (side.label, side.route, side.model, side.dtype or ""))]
        for name, side in (("A", result.a), ("B", result.b))
    )
    for workload in dict.fromkeys(describe_workload(it.params) for it in result.comparisons):
        print(f"\n{one_line(workload)}".rstrip("\n"))
        rows = (it for it in result.comparisons if describe_workload(it.params) == workload)
        print_table(map(_row, rows), indent=2)
    print(f"\n{_AGREEMENT[result.outputs.agree]} ({one_line(result.outputs.detail)}).")
    for note in result.notes:
        print(note)
    print(
        f"B against A: {result.verdict}, at a threshold of {result.threshold * 100:g}%, after "
        f"{counted(result.pairs, 'pair')} in {result.seconds:.0f} s."
    )


def _row(it: AbComparison) -> list[str]:
    if it.ratio is None or it.a is None or it.b is None:
        return [it.verdict, it.metric, "not measured", "", ""]
    interval = " to ".join(map(change, it.interval)) if it.interval else "too few pairs"
    values = f"{number(it.a)} → {number(it.b)} {it.unit}"
    return [it.verdict, it.metric, values, change(it.ratio), f"({interval})"]
