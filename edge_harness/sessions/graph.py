"""One graph, loaded on a device, with the measurement of where it runs."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import ClassVar

from ..client.tensor_link import RunTimes, TensorLink
from ..client.worker import Worker
from ..errors import Refusal, Refused, WorkerError
from ..machine.resources import usable_cores
from ..models.graphs.graph_file import GraphFile
from ..planning.budget import graph_bytes
from ..planning.target import reserve
from ..routes.registry import installed_routes
from ..routes.resolve import ResolvedRoute, masked
from ..worker.wire.calls import LoadGraph
from ..worker.wire.tensors import Array, Tensors, packed_size
from .operators import TimeProfile
from .placement import Placement
from .session import Session

_PROFILED_RUNS = 2  # After the first run, which is slow.


class GraphSession(Session):
    """A loaded graph that has run once. `run` blocks, so its timing includes no other work."""

    placement: Placement
    outputs: Tensors
    """The outputs of the first run, on `inputs`."""
    session_s: float
    warm_up_s: float
    link: TensorLink
    service: ClassVar[str]
    """The worker service that runs this kind of graph."""
    has_optimiser: ClassVar[bool] = False
    """Whether `optimise=False` changes what runs."""
    has_profiler: ClassVar[bool] = False
    time_profile = TimeProfile(note="This runtime gives no time for each operator.")
    """Measured only if the session was opened with `time_operators`."""

    def __init__(self, route: ResolvedRoute, graph: GraphFile) -> None:
        self.route, self.graph, self.inputs = route, graph, graph.inputs

    @staticmethod
    async def open(
        route: ResolvedRoute, graph: GraphFile, optimise: bool = True, time_operators: bool = False
    ) -> "GraphSession":
        """Load the graph. Raise Refused if it does not fit or the provider cannot compile it."""
        if refusal := route.refusal or masked(route) or _wrong_format(route, graph):
            raise Refused(refusal)
        session = route.spec.backend.graph_session()(route, graph)
        input_bytes = packed_size(graph.inputs)
        size = graph_bytes(graph.stored_bytes, input_bytes, route.spec.runtime_reserve)
        reservation = reserve(route, graph.path.name, size)
        async with session._opening() as undo:
            worker = await Worker.start(route, session.service, reservation)
            undo.push_async_callback(worker.close)
            session.link, session.versions = await TensorLink.open(worker), worker.versions
            undo.push_async_callback(session.close)
            await session._load(optimise, time_operators and session.has_profiler)
            await worker.memory()  # The worker's own report corrects the reservation.
            # Shrink the reservation only on a CPU, because the peak leaves out a driver's memory.
            if route.device.kind == "cpu" or route.emulated:
                reservation.settle()
        return session

    @property
    def times(self) -> RunTimes:
        """The `device_s` and `round_trip_s` of the latest run."""
        return self.link.times

    def run(
        self, inputs: Mapping[str, Array] | None = None, out: Mapping[str, Array] | None = None
    ) -> Tensors:
        """Run the graph and return its outputs.

        `inputs` defaults to the graph's own inputs. If `out` is given, the outputs are written into
        its arrays.
        """
        return self.link.run(self.inputs if inputs is None else inputs, out)

    def process_ids(self) -> set[int]:
        return self.link.worker.process_ids()

    async def close(self) -> None:
        await self.link.close()

    async def _load(self, optimise: bool, time_operators: bool) -> None:
        route, graph, worker = self.route, self.graph, self.link.worker
        try:
            with self._load_call(route.settings.threads or usable_cores(), optimise) as call:
                self.session_s = await worker.call(call)
            self.outputs = self.run()
            self.warm_up_s = self.times.round_trip_s
            for _ in range(_PROFILED_RUNS * time_operators):
                self.run()
        except WorkerError as error:
            if error.detail is None or not worker.is_usable:
                raise
            message = f"the provider cannot run {graph.path.name}. {error.detail}\n"
            remedy = "Fix the problem that the provider reports, or choose another --route."
            raise Refused(route.refusing("provider_declined_graph", message, remedy)) from None
        self.link.limit_calls("call_timeout")
        await self.link.share(packed_size(self.inputs), packed_size(self.outputs))
        self.placement = await self._measure()

    @abstractmethod
    def _load_call(self, threads: int, optimise: bool) -> AbstractContextManager[LoadGraph]:
        """Yield the call that loads the graph. Temporary files last until the block ends."""

    @abstractmethod
    async def _measure(self) -> Placement:
        """Measure where the first run executed."""


def _wrong_format(route: ResolvedRoute, graph: GraphFile) -> Refusal | None:
    if route.spec.backend.graph_family == graph.family:
        return None
    routes = installed_routes().values()
    names = " or ".join(it.name for it in routes if it.backend.graph_family == graph.family)
    message = f"this route does not run a graph in {graph.full_format}."
    return route.refusing("weight_format_unsupported", message, f"Choose --route {names}.")
