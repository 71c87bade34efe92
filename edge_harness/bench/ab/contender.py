"""One side of an A/B test: its case, its workloads and its loaded sessions."""

import statistics
from collections import ChainMap
from collections.abc import Mapping
from contextlib import AsyncExitStack

from ...routes.resolve import ResolvedRoute
from ...sessions.session import Session
from ...tasks.task import case_on
from ...tasks.workload import Outputs
from .idling import Idler

_MEASUREMENTS_PER_BLOCK = 5


class Contender:
    """A side. Once loaded, it uses the CPU only inside its own methods."""

    def __init__(self, label: str, route: ResolvedRoute) -> None:
        self.label, self.route = label, route
        self.sessions: list[Session] = []
        self.idler = Idler([])
        self.plan()

    def plan(self) -> None:
        """Plan anew. Do this while nothing is loaded, or the planner may lower the precision."""
        self.case = case_on(self.route)
        self.workloads = self.case.workloads()

    def key(self, workload: int, metric: str) -> str:
        """Return a name for the metric that is unique among the workloads."""
        return f"{metric}.{workload + 1}" if self.workloads[1:] else metric

    async def load(self) -> None:
        for workload in self.workloads:
            self.sessions += [it for it in await workload.load() if it not in self.sessions]
        self.case.versions = dict(ChainMap(*(session.versions for session in self.sessions)))
        self.idler = Idler(self.sessions)
        await self.idler.rest()

    async def unload(self) -> None:
        self.idler.wake()
        async with AsyncExitStack() as closing:
            while self.sessions:
                closing.push_async_callback(self.sessions.pop().close)

    async def measure(self, number: int) -> Mapping[str, float]:
        self.idler.wake()
        values = {
            self.key(index, metric): value
            for index, workload in enumerate(self.workloads)
            for metric, value in (await workload.measure(number)).items()
        }
        await self.idler.rest()
        return values

    async def measure_block(self, number: int) -> Mapping[str, float]:
        """Warm up, and return the medians of a few measurements."""
        warm_up = self.route.settings.warmup_runs
        size = warm_up + _MEASUREMENTS_PER_BLOCK
        block = [await self.measure(number * size + step) for step in range(size)][warm_up:]
        keys = {key for values in block for key in values}
        return {key: statistics.median(it[key] for it in block if key in it) for key in keys}

    async def outputs(self) -> list[Outputs]:
        self.idler.wake()
        outputs = [await workload.outputs() for workload in self.workloads]
        await self.idler.rest()
        return outputs
