"""`edge-harness diagnose`"""

import argparse
import asyncio
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ...config.secrets import scrub_record, secret_values
from ...config.settings import parse_value
from ...config.values import number
from ...errors import BadInput, ExitStatus, HarnessError
from ...machine.laptop import host_name
from ...results.diagnosis import RECORD_NAME
from ...results.history.writing import append
from ...results.record import Outcome, Record, new_run_id, to_plain, to_storable
from ...results.wording import counted
from ...routes.provenance import describe_environment
from ...routes.resolve import ResolvedRoute
from ...routes.table import Config
from ...tables import as_line, print_table
from ...tasks.graph.diagnosis import search
from ...tasks.graph.diagnosis.findings import Diagnosis, Fault, Remedy
from ..progress import showing_progress
from ..result import Result
from .place import output_rows, read_graphs

_SHOWN = 10
_SHOWN_NAMES = 12
_RECORDED_ITEMS = 2000
_WRITTEN = re.compile(r"fault-\d+|remedy\.onnx(\.data)?", re.IGNORECASE)


def diagnose(config: Config, arguments: argparse.Namespace) -> Result:
    asked = arguments.min_snr
    min_snr_db = None if asked is None else parse_value(number(0, 150), asked, "--min-snr")
    output = arguments.output and _empty_folder(arguments.output)
    graphs, references = zip(*read_graphs(config, arguments), strict=True)
    request = search.DiagnosisRequest(list(graphs), references[0], min_snr_db, output)
    with showing_progress(), asyncio.Runner() as runner:
        # `runner.run` turns Ctrl-C into a cancellation, which a blocked graph ignores.
        result, route = runner.get_loop().run_until_complete(search.diagnose(config, request))
    for refusal in result.refusals:
        print(refusal)
    document = to_plain(result)
    if not route:
        print("\nrefused")
        return ExitStatus.REFUSED, document
    _show(result, route)
    config.warn_of_ignored(config.ignored_on(route.name))
    _record(result, route, document)
    return ExitStatus.FAILED if result.faults or result.unverified else ExitStatus.PASSED, document


def _empty_folder(path: Path) -> Path:
    """Create --output before the long search. An earlier run's files would be taken for its own."""
    path = Path(os.path.expanduser(path)).absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        for name in filter(_WRITTEN.fullmatch, sorted(it.name for it in path.iterdir())):
            problem = f"--output {path} holds {name}, perhaps from an earlier diagnosis."
            raise BadInput(f"{problem} Name another folder.")
    except OSError as error:
        raise BadInput(f"Cannot use --output {path} ({error.strerror}). Name a folder.") from None
    return path


def _show(result: Diagnosis, route: ResolvedRoute) -> None:
    samples = f", {counted(result.samples, 'sample')}" if result.samples > 1 else ""
    if 0 < result.searched_samples < result.samples:
        samples += f", of which the worst {result.searched_samples} were searched"
    print(f"\n{as_line(result.graph.path)}: {result.graph.format}{samples}")
    against = result.reference or "the CPU provider, unoptimised"
    outputs = sorted(result.outputs, key=lambda it: it.ok is not False)
    print_table(output_rows(outputs[:_SHOWN], against), indent=2)
    for rank, fault in enumerate(result.faults[:_SHOWN], 1):
        print(f"\n{rank}. {as_line(fault.node)} ({as_line(fault.op)})")
        print_table(_fault_rows(fault), indent=3)
    if more := result.faults[_SHOWN:]:
        print(f"\nAnd {len(more)} more: {_names([fault.node for fault in more])}")
    if result.remedy:
        print()
        print_table(_remedy_rows(result.remedy, route))
    elif result.reference:
        _show_ranking(result)
    elif not result.unverified:
        print("\nThe device agrees with the CPU. To check the file itself, give --reference.")
    for note in result.unverified[:_SHOWN]:
        print(f"\nunverified: {as_line(note)}")
    emulated = ", emulated" if route.emulated else ""
    print(f"\n{route.name}: {_summary(result)} on {result.device}{emulated}")


def _summary(result: Diagnosis) -> str:
    if result.faults:
        return counted(len(result.faults), "fault")
    return "unverified" if result.unverified else "no fault"


def _fault_rows(fault: Fault) -> Iterator[tuple[str, str]]:
    yield fault.kind, as_line(fault.cause)
    if fault.nodes[1:]:
        yield "nodes", _names(fault.nodes)
    if fault.local_snr_db is not None:
        total = fault.accumulated_snr_db
        inherited = "" if total is None else f"; {total:.1f} dB with the error that it inherits"
        yield "SNR", f"{fault.local_snr_db:.1f} dB on the reference's inputs{inherited}"
    if fault.sample:
        yield "sample", as_line(fault.sample)
    if written := fault.reproducer:
        weights = f"{written.weight_bytes:,} bytes of" if written.has_weights else "no"
        yield "reproducer", as_line(f"{written.script}, which holds {weights} weights")


def _remedy_rows(remedy: Remedy, route: ResolvedRoute) -> Iterator[tuple[str, str]]:
    if remedy.on_cpu:
        where = "unoptimised" if route.uses_cpu_provider else "on the CPU"
        yield "remedy", f"Keep {counted(len(remedy.on_cpu), 'node')} {where}:"
        yield "", _names(remedy.on_cpu)
    if kept := remedy.from_reference:
        yield "remedy", f"Keep {counted(len(kept), 'node')} as in the reference:"
        yield "", _names(kept)
    worst = min(remedy.outputs, key=lambda it: (it.ok is not False, it.highest_bound_db))
    yield "verified" if remedy.verified else "NOT verified", as_line(f"With this, {worst}")
    if remedy.graph:
        yield "graph", as_line(str(remedy.graph))


def _show_ranking(result: Diagnosis) -> None:
    """Show where an honestly quantised graph loses the most."""
    known = [(it.local_snr_db, it) for it in result.against_reference if it.local_snr_db]
    if worst := [it for it in sorted(known, key=lambda it: it[0])[:5] if it[0] < 60]:
        print("\nThese nodes lose the most. Pass --min-snr to learn which to keep in float.")
        rows = ((f"{snr_db:.1f} dB", as_line(it.node), as_line(it.op)) for snr_db, it in worst)
        print_table(rows, indent=2, right=[0])


def _names(names: list[str]) -> str:
    more = f", and {len(names) - _SHOWN_NAMES} more (see --json)" if names[_SHOWN_NAMES:] else ""
    return as_line(", ".join(names[:_SHOWN_NAMES]) + more)


def _record(result: Diagnosis, route: ResolvedRoute, document: dict[str, Any]) -> None:
    """Append the diagnosis to the history, for the report. It is no part of any run."""
    outcome: Outcome = "failed" if result.faults else "skipped" if result.unverified else "passed"
    settings, provider = route.settings, route.spec.provider
    record = Record(
        kind="criterion",
        run_id=new_run_id(),
        host=settings.host or host_name(),
        route=route.name,
        model=result.graph.path,
        name=RECORD_NAME,
        outcome=outcome,
        reason=None if outcome == "passed" else _summary(result),
        params={"device": route.device.kind, "emulated": route.emulated},
        evidence={**document, "faults": document["faults"][:_RECORDED_ITEMS]},
        environment=describe_environment(route, result.versions),
    )
    secrets = secret_values(route.spec.env, provider.options if provider else {}, settings.label)
    try:
        append(
            settings.history, msgspec.convert(scrub_record(to_storable(record), secrets), Record)
        )
    except HarnessError as error:  # The diagnosis stands without its record.
        logging.getLogger(__name__).warning("%s", error)
