"""`edge-harness place`"""

import argparse
import asyncio
from pathlib import Path

from ...errors import BadInput, ExitStatus
from ...models.graphs.graph_file import GraphFile
from ...results.record import to_plain
from ...routes.table import Config
from ...tasks.graph import place as placing
from ..main import Result


def place(config: Config, arguments: argparse.Namespace) -> Result:
    if bool(arguments.path) == bool(arguments.graph):
        raise BadInput('Name one graph, as in "edge-harness place model.onnx".')
    named = config.settings.route
    settings = config.route_settings.get(named[0] if len(named) == 1 else "", config.settings)
    graph = GraphFile(Path(arguments.path or arguments.graph), settings)
    other = arguments.reference_graph
    reference = placing.read_reference(Path(other), graph) if other else None
    with asyncio.Runner() as runner:
        # Not its `run`, which turns Ctrl-C into a cancel that a blocked graph would never see.
        report = runner.get_loop().run_until_complete(placing.place(config, graph, reference))
    _show(report)
    if not report.admitted:
        return ExitStatus.REFUSED, to_plain(report)
    held = all(output.ok for output in report.outputs)
    return ExitStatus.HELD if held else ExitStatus.DID_NOT_HOLD, to_plain(report)


def _show(report: placing.Report) -> None:
    graph, seen, timing = report.graph, report.placement, report.timing
    for refusal in report.refusals:
        print(refusal)
    print(f"\n{graph.path}: {graph.format}, opset {graph.opset}")
    if seen and seen.fraction is not None:
        nodes = f", {seen.device_nodes} of {seen.nodes} nodes" if seen.nodes else ""
        print(f"  placement  {seen.fraction:.1%} of {seen.basis} on {seen.provider}{nodes}")
        for left in seen.cpu_ops:
            print(f"  on the CPU {left}")
    for output in report.outputs:
        verdict = {True: "right", False: "WRONG", None: "unchecked"}[output.ok]
        print(f"  {verdict:10} {output}, against {report.compared_with}")
    if timing:
        print(f"  session    {_ms(timing.session_s)}, then {_ms(timing.warm_up_s)} to warm up")
        print(
            f"  a run      {_ms(timing.round_trip_s)}: {_ms(timing.device_s)} on the device, "
            f"{_ms(timing.transport_s)} through {timing.transport}"
        )
        if timing.cpu_s and timing.cpu_s != timing.device_s:
            speed = timing.cpu_s / timing.round_trip_s
            print(f"  CPU alone  {_ms(timing.cpu_s)}; device and trip are {speed:.2g}x as fast")
    emulated = ", emulated" if seen and seen.emulated else ""
    print(
        f"\n{report.route}: admitted on {report.device}{emulated}"
        if report.admitted
        else "\nrefused"
    )


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 3}f} ms"
