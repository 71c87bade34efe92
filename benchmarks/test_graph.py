"""Time a graph's computation, data transfer and loading."""

import pytest
import pytest_asyncio

from edge_harness.bench.graph_times import graph_to_time, time_loads, time_runs


class Clock:
    """A timer for pytest-benchmark that replays the times measured by the worker."""

    __name__ = "worker_clock"
    now = 0.0

    def __call__(self):
        return self.now

    def replay(self, benchmark, seconds):
        def rewind():
            self.now = 0.0

        def advance():
            self.now = next(remaining, 0.0)

        remaining = iter(seconds)
        benchmark.pedantic(advance, setup=rewind, rounds=len(seconds))


CLOCK = Clock()


@pytest_asyncio.fixture(loop_scope="session")
async def timed_graph(edge_window, edge_trial, edge_graph, edge_record, tmp_path):
    """Return the session to time, after checking the graph's placement and outputs."""
    await edge_trial.close()
    path, inputs = await graph_to_time(edge_trial, tmp_path)
    edge_record.params["graph"] = path.name
    placed = await edge_graph(path, inputs)
    graph = placed.graph
    edge_record.params["digest"] = graph.identity.digest[-12:]
    edge_record.params |= {f"dim_{name}": size for name, size in graph.dims.items()}
    return placed


@pytest.mark.benchmark(group="graph latency", timer=CLOCK)
async def test_graph_latency(benchmark, timed_graph):
    CLOCK.replay(benchmark, [run.device_s for run in await time_runs(timed_graph)])


@pytest.mark.benchmark(group="graph transport", timer=CLOCK)
async def test_graph_transport(benchmark, timed_graph):
    CLOCK.replay(
        benchmark, [run.round_trip_s - run.device_s for run in await time_runs(timed_graph)]
    )
    benchmark.extra_info["transport"] = timed_graph.link.transport


@pytest.mark.benchmark(group="graph load", timer=CLOCK)
async def test_graph_load(benchmark, timed_graph):
    await timed_graph.close()
    CLOCK.replay(benchmark, await time_loads(timed_graph.route, timed_graph.graph))
