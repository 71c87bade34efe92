"""Choose a graph for the graph benchmarks, and time its runs and loads."""

import asyncio
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..client.tensor_link import RunTimes
from ..models.graphs.graph_file import GraphFile
from ..routes.resolve import ResolvedRoute
from ..sessions.graph import GraphSession
from ..tasks.task import Case
from ..worker.wire.tensors import Tensors
from .sweep import DEFAULT_RUNS

_ROWS, _WIDTH, _HIDDEN = 32, 576, 1536
_DEFAULT_S, _MAX_RUNS = 1.0, 1000


async def graph_to_time(case: Case, folder: Path) -> tuple[Path, Tensors | None]:
    """Return --graph, or else a graph of the case's model, or else a small MLP."""
    if case.route.settings.graph:
        return case.route.settings.graph, None
    return await case.graph_to_time() or (_write_mlp(folder / "mlp.onnx"), None)


async def time_runs(session: GraphSession) -> list[RunTimes]:
    """Time `--runs` runs, or by default as many runs as fit in one second."""
    settings = session.route.settings
    for _ in range(settings.warmup_runs):
        session.run()
    least, most = settings.runs or DEFAULT_RUNS, settings.runs or _MAX_RUNS
    times: list[RunTimes] = []
    until = time.monotonic() + _DEFAULT_S
    while len(times) < least or (len(times) < most and time.monotonic() < until):
        session.run()
        times.append(session.times)
        await asyncio.sleep(0)  # A run blocks, so a dirty window can cancel only here.
    return times


async def time_loads(route: ResolvedRoute, graph: GraphFile) -> list[float]:
    """Time session creation, each time in a new worker. The provider's compile cache is kept."""
    seconds = []
    for _ in range(route.settings.runs or DEFAULT_RUNS):
        async with await GraphSession.open(route, graph) as session:
            seconds.append(session.session_s)
    return seconds


def _write_mlp(path: Path) -> Path:
    random = np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(random.normal(0, 0.05, shape).astype(np.float32), name)
        for name, shape in (("up", (_WIDTH, _HIDDEN)), ("down", (_HIDDEN, _WIDTH)))
    ]
    nodes = [
        helper.make_node("MatMul", ["x", "up"], ["wide"], "widen"),
        helper.make_node("Relu", ["wide"], ["active"], "activate"),
        helper.make_node("MatMul", ["active", "down"], ["y"], "narrow"),
    ]
    x, y = (helper.make_tensor_value_info(it, TensorProto.FLOAT, (_ROWS, _WIDTH)) for it in "xy")
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return path
