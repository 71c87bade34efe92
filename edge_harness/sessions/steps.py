"""A worker that runs a task's code on tensors: its processor, its reference or its program."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from ..client.tensor_link import TensorLink
from ..client.worker import Worker
from ..planning.ledger import Reservation
from ..routes.resolve import ResolvedRoute
from ..worker.wire.calls import Call
from ..worker.wire.inference import FirstRun, GetFirstRuns, LoadModel, RecordCalls
from ..worker.wire.tensors import Tensors
from .placement import Placement
from .session import Session

_SHARED_BYTES = 2 << 20  # Larger tensors go through the socket.


class StepSession(Session):
    """The controller's end of a StepService. Its calls block, as those of a graph do."""

    link: TensorLink
    busy_s = 0.0
    """The total time that the worker has spent on calls."""
    started = 0
    """The number of times that a method was started."""

    def __init__(self, route: ResolvedRoute) -> None:
        self.route = route

    @property
    def worker(self) -> Worker:
        return self.link.worker

    async def start(self, service: str, load: Call[None], reservation: Reservation) -> Self:
        async with self._opening() as undo:
            worker = await Worker.start(self.route, service, reservation)
            undo.push_async_callback(worker.close)
            self.link, self.versions = await TensorLink.open(worker), worker.versions
            undo.push_async_callback(self.close)
            await worker.call(load)
            await self.link.share(_SHARED_BYTES, _SHARED_BYTES)
        return self

    def steps(self, method: str, inputs: Tensors) -> Iterator[Tensors]:
        """Yield what the method returns or yields. Each item is computed only on request."""
        self.started += 1
        outputs, reply = self.link.request(inputs, {"method": method})
        while "ended" not in reply:
            self.busy_s += reply["device_s"]
            yield outputs
            if "more" not in reply:
                return
            outputs, reply = self.link.request({}, {"method": method, "next": True})

    async def close(self) -> None:
        await self.link.close()


@dataclass(frozen=True)
class ProgramLoading:
    """What a runtime needs to load a model. `graphs` is empty if it loads the checkpoint."""

    program: str
    options: dict[str, Any]
    dtype: str
    graphs: Mapping[str, Path]
    checkpoint: Path | None = None
    torch_parts: str | None = None


class ProgramSession(StepSession):
    """A task's program with its graphs, on the route's device."""

    service: ClassVar[str]
    weight_copies: ClassVar[float]
    """The runtime's peak memory for the weights, as a multiple of their size."""
    loading: ProgramLoading

    async def load(self, loading: ProgramLoading, threads: int, reservation: Reservation) -> Self:
        self.loading = loading
        self._placements: list[tuple[FirstRun, Placement]] = []
        try:
            call = self._load_call(threads)
        except BaseException:
            reservation.release()
            raise
        return await self.start(self.service, call, reservation)

    async def record_calls(self, folder: Path | None, most: int = 0) -> None:
        """Save the inputs and outputs of each graph's next calls, or stop if `folder` is None."""
        path = self.route.python.path_to(folder) if folder else None
        await self.worker.call(RecordCalls(path, most))

    async def placements(self) -> dict[str, Placement]:
        """Return the placement of each graph that has run, and of each shape that was compiled."""
        for run in (await self.worker.call(GetFirstRuns()))[len(self._placements) :]:
            self._placements.append((run, await self._measure(run)))
        graphs = [run.graph for run, _ in self._placements]
        return {
            _part_name(run, has_several_shapes=graphs.count(run.graph) > 1): placement
            for run, placement in self._placements
        }

    @abstractmethod
    def _load_call(self, threads: int) -> LoadModel: ...

    @abstractmethod
    async def _measure(self, run: FirstRun) -> Placement: ...


def _part_name(run: FirstRun, has_several_shapes: bool) -> str:
    shapes = dict.fromkeys("x".join(map(str, shape)) for shape in run.shapes.values())
    return f"the {run.graph}" + (f" at {', '.join(shapes)}" if has_several_shapes else "")
