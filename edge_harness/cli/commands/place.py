"""`edge-harness place`"""

import argparse
import asyncio
from collections.abc import Iterator
from pathlib import Path

from ...errors import BadInput, ExitStatus
from ...results.record import to_plain
from ...routes.table import Config
from ...tables import print_table
from ...tasks.graph import place as placing
from ..result import Result


def place(config: Config, arguments: argparse.Namespace) -> Result:
    if bool(arguments.path) == bool(arguments.graph):
        raise BadInput('Name one graph, as in "edge-harness place model.onnx".')
    named = config.settings.route
    settings = config.route_settings.get(named[0] if len(named) == 1 else "", config.settings)
    other = arguments.reference_graph
    path = Path(arguments.path or arguments.graph)
    shapes = placing.read_shapes(path, Path(other) if other else None, settings)
    reports = []
    with asyncio.Runner() as runner:
        for graph, reference in shapes:
            # `runner.run` turns Ctrl-C into a cancellation, which a blocked graph ignores.
            running = placing.place(config, graph, reference)
            reports.append(runner.get_loop().run_until_complete(running))
            _show(reports[-1])
    # The top-level keys describe the worst shape, so that a script that reads them misses nothing.
    worst = max(reports, key=lambda report: (_status(report), bool(report.wrong_outputs())))
    if worst.route:
        config.warn_of_ignored(config.ignored_on(worst.route))
    return _status(worst), {**to_plain(worst), "shapes": to_plain(reports)}


def _status(report: placing.GraphReport) -> ExitStatus:
    if not report.admitted:
        return ExitStatus.REFUSED
    return ExitStatus.PASSED if all(it.ok for it in report.outputs) else ExitStatus.FAILED


def _show(report: placing.GraphReport) -> None:
    for refusal in report.refusals:
        print(refusal)
    dims = "".join(f", {name}={size}" for name, size in report.dims.items())
    print(f"\n{report.graph.path}: {report.graph.format}, opset {report.graph.opset}{dims}")
    print_table(_rows(report), indent=2)
    emulated = ", emulated" if report.placement and report.placement.emulated else ""
    admitted = f"{report.route}: admitted on {report.device}{emulated}"
    print(f"\n{admitted if report.admitted else 'refused'}")


def _rows(report: placing.GraphReport) -> Iterator[tuple[str, str]]:
    if (placement := report.placement) and placement.fraction is not None:
        nodes = f", {placement.device_nodes} of {placement.nodes} nodes" if placement.nodes else ""
        yield (
            "placement",
            f"{placement.fraction:.1%} of {placement.basis} on {placement.provider}{nodes}",
        )
        yield from (("on the CPU", str(left)) for left in placement.cpu_ops)
    for output in report.outputs:
        verdict = {True: "correct", False: "WRONG", None: "unchecked"}[output.ok]
        yield verdict, f"{output}, compared with {report.compared_with}"
    if timing := report.timing:
        yield "session", f"{_ms(timing.session_s)}, then {_ms(timing.warm_up_s)} to warm up"
        parts = f"{_ms(timing.device_s)} on the device, {_ms(timing.transport_s)}"
        yield "per run", f"{_ms(timing.round_trip_s)}: {parts} through {timing.transport}"
        if timing.cpu_s and timing.cpu_s != timing.device_s:
            speed = timing.cpu_s / timing.round_trip_s
            yield "CPU only", f"{_ms(timing.cpu_s)}; speed-up with transfer: {speed:.2g}x"


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 3}f} ms"
