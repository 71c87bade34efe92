"""One worker that loads and runs many cuts of a graph, and is replaced when a cut kills it."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path

import onnx

from ..client.tensor_link import TensorLink
from ..client.worker import Worker
from ..errors import Refused, WorkerError
from ..machine.resources import usable_cores
from ..planning.target import reserve
from ..routes.resolve import ResolvedRoute, masked
from ..worker.wire.calls import LoadGraph
from ..worker.wire.tensors import Array, Tensors
from .placement import Placement
from .session import Session


class CutFailed(WorkerError):
    """A cut did not compile or run. `detail` is None if the worker crashed or hung."""

    @property
    def first_line(self) -> str:
        """What happened, without the route's name and the worker's output."""
        line = (self.detail or str(self).partition(": ")[2]).partition("\n")[0]
        return line.removeprefix('the worker failed at "load": ').removesuffix(" Its output ends:")


class CutSession(Session):
    """Runs cuts whose weights are in `folder`. The worker starts with the first cut."""

    def __init__(self, route: ResolvedRoute, folder: Path, size: int, optimise: bool) -> None:
        """`size` is the memory to reserve."""
        self.route, self.versions = route, route.versions
        self._folder, self._size, self._optimise = folder, size, optimise
        self._link: TensorLink | None = None
        self._loaded = b""

    async def run(self, cut: onnx.ModelProto, values: Mapping[str, Array]) -> Tensors:
        """Run the cut on its inputs from `values`. Raise CutFailed if the cut is at fault."""
        link, data = await self._connect(), cut.SerializeToString()
        try:
            if data != self._loaded:
                self._loaded, path = b"", self._folder / "cut.onnx"
                path.write_bytes(data)
                threads = self.route.settings.threads or usable_cores()
                await link.worker.call(self._load_call(path, threads))
                self._loaded = data
            return link.run({value.name: values[value.name] for value in cut.graph.input})
        except WorkerError as error:
            failed = CutFailed(str(error))
            failed.detail = error.detail if link.worker.is_usable else None
            if failed.detail is None:
                await self.close()
            raise failed from None

    @property
    def last_run_s(self) -> float:
        assert self._link
        return self._link.times.device_s

    async def close(self) -> None:
        link, self._link, self._loaded = self._link, None, b""
        if link:
            await link.close()

    async def worker(self) -> Worker:
        return (await self._connect()).worker

    @abstractmethod
    async def measure(self, cut: onnx.ModelProto, inputs: Mapping[str, Array]) -> Placement:
        """Measure where the cut ran. It must be loaded, and have run exactly once."""

    @abstractmethod
    async def write_script(self, folder: Path, least_db: float, runs: int) -> Path:
        """Write a program that runs the reproducer in `folder` without the harness."""

    @abstractmethod
    def _load_call(self, path: Path, threads: int) -> LoadGraph: ...

    async def _connect(self) -> TensorLink:
        if self._link is None:
            if refusal := self.route.refusal or masked(self.route):
                raise Refused(refusal)
            service = self.route.spec.backend.graph_session().service
            reservation = reserve(self.route, "The diagnosis", self._size)
            async with self._opening() as undo:
                worker = await Worker.start(self.route, service, reservation)
                undo.push_async_callback(worker.close)
                self._link, self.versions = await TensorLink.open(worker), worker.versions
        return self._link
