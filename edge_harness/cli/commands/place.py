"""`edge-harness place`"""

import argparse
import asyncio
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import BadInput, ExitStatus
from ...models.graphs.graph_file import GraphFile
from ...results.record import to_plain
from ...routes.table import Config
from ...tables import as_line, print_table
from ...tasks.graph import place as placing
from ...tasks.outputs import OutputCheck, badness
from ..result import Result

_SHOWN = 5
_VERDICTS = {True: "correct", False: "WRONG", None: "unchecked"}


def read_graphs(
    config: Config, arguments: argparse.Namespace
) -> list[tuple[GraphFile, GraphFile | None]]:
    """Read the command's graph and its reference, once for each shape."""
    if bool(arguments.path) == bool(arguments.graph):
        command = arguments.command.replace("external", "place")
        raise BadInput(f'Name one graph, as in "edge-harness {command} model.onnx".')
    named = config.settings.route
    settings = config.route_settings.get(named[0] if len(named) == 1 else "", config.settings)
    other = arguments.reference_graph
    path = Path(arguments.path or arguments.graph)
    return placing.read_shapes(path, Path(other) if other else None, settings)


def place(config: Config, arguments: argparse.Namespace) -> Result:
    shapes, reports = read_graphs(config, arguments), []
    with asyncio.Runner() as runner:
        for graph, reference in shapes:
            # `runner.run` turns Ctrl-C into a cancellation, which a blocked graph ignores.
            running = placing.place(config, graph, reference)
            reports.append(runner.get_loop().run_until_complete(running))
            _show(reports[-1])
    if len(reports) > 1:
        print()
        print_table([("shape", "on the device", "outputs", "per run"), *map(_shape_row, reports)])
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
    dims += f", {report.samples} samples" if report.samples > 1 else ""
    print(f"\n{report.graph.path}: {report.graph.format}, opset {report.graph.opset}{dims}")
    print_table([*_rows(report), *_profile_rows(report)], indent=2)
    if report.diagnose:
        print(f"\nTo find the faulty node: {as_line(report.diagnose)}")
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
    yield from output_rows(report.outputs, report.compared_with)
    if timing := report.timing:
        yield "session", f"{_ms(timing.session_s)}, then {_ms(timing.warm_up_s)} to warm up"
        parts = f"{_ms(timing.device_s)} on the device, {_ms(timing.transport_s)}"
        yield "per run", f"{_ms(timing.round_trip_s)}: {parts} through {timing.transport}"
        if timing.cpu_s and timing.cpu_s != timing.device_s:
            speed = timing.cpu_s / timing.round_trip_s
            yield "CPU only", f"{_ms(timing.cpu_s)}; speed-up with transfer: {speed:.2g}x"


def output_rows(outputs: Iterable[OutputCheck], against: str | None) -> Iterator[tuple[str, str]]:
    return ((_VERDICTS[it.ok], as_line(f"{it}, compared with {against}")) for it in outputs)


def _profile_rows(report: placing.GraphReport) -> Iterator[tuple[str, str]]:
    for rank, it in enumerate(report.operators[:_SHOWN]):
        what = as_line(f"{it.node} ({it.op})")
        if it.is_fused:
            what = f"{it.fused_nodes} nodes, fused" if it.fused_nodes else "a fused part"
        yield (
            "" if rank else "slowest",
            f"{it.share:4.0%}  {_ms(it.seconds)} on {it.device}: {what}",
        )
    crossings = sorted(report.crossings, key=lambda it: (-(it.seconds or 0), -(it.bytes or 0)))
    for rank, each in enumerate(crossings[:_SHOWN]):
        cost = "not timed" if each.seconds is None else _ms(each.seconds)
        cost = f"about {cost}" if each.basis == "estimate" else cost
        size = "" if each.bytes is None else f"{each.bytes:,} bytes "
        path = as_line(f"from {each.from_node} to {each.to_node}")
        yield "" if rank else "crossings", f"{cost}: {size}to the {each.to_device}, {path}"
    if more := crossings[_SHOWN:]:
        yield "", f"and {len(more)} more"
    if report.profile_note:
        yield "profile", report.profile_note


def _shape_row(report: placing.GraphReport) -> tuple[str, str, str, str]:
    dims = ", ".join(f"{name}={size}" for name, size in report.dims.items()) or "other inputs"
    if not (report.placement and report.timing):
        return dims, "refused", "", ""
    verdict = _VERDICTS[max(report.outputs, key=badness).ok]
    return dims, f"{report.placement.fraction:.1%}", verdict, _ms(report.timing.round_trip_s)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 3}f} ms"
