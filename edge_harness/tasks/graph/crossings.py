"""Estimate the cost of a crossing that the provider hides inside its own fused event."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from ...errors import Refused, WorkerError
from ...planning.budget import graph_bytes
from ...routes.resolve import ResolvedRoute
from ...sessions.cuts import CutSession
from ...sessions.operators import Crossing

_MAX_SIZES, _RUNS = 6, 7
_ROUND_TRIP = """<ir_version: 8, opset_import: ["": 17]>
    crossing (float[1,{0}] x) => (float[1,{0}] y) {{ [crossing] y = Relu(x) }}"""


async def with_estimates(route: ResolvedRoute, crossings: list[Crossing]) -> list[Crossing]:
    """Give each crossing without a time half of the time of a Relu of its size on the device.

    That graph does little more than start the device, and copy the tensor in and out.
    """
    sizes = sorted({it.bytes for it in crossings if it.bytes and it.seconds is None})[-_MAX_SIZES:]
    session, seconds = route.spec.backend.cut_session(), {}
    if not (sizes and session):
        return crossings
    memory = graph_bytes(0, sizes[-1], route.spec.runtime_reserve)
    with tempfile.TemporaryDirectory(prefix="edge-harness-", ignore_cleanup_errors=True) as folder:
        async with session(route, Path(folder), memory, optimise=True) as device:
            with suppress(Refused, WorkerError):  # The cost then stays unknown.
                for size in sizes:
                    seconds[size] = await _one_way_s(device, size)
    return [
        replace(it, seconds=estimate, basis="estimate")
        if it.seconds is None and (estimate := seconds.get(it.bytes or 0))
        else it
        for it in crossings
    ]


async def _one_way_s(device: CutSession, size: int) -> float | None:
    inputs = {"x": np.ones((1, -(-size // 4)), np.float32)}
    graph = onnx.parser.parse_model(_ROUND_TRIP.format(inputs["x"].size))
    await device.run(graph, inputs)
    if (await device.measure(graph, inputs)).fraction != 1:
        return None
    times = []
    for _ in range(_RUNS):
        await device.run(graph, inputs)
        times.append(device.last_run_s)
    return min(times) / 2
