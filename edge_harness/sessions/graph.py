"""One graph, loaded on a device, with the measurement of where it runs."""

import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from ..client.tensor_link import RunTimes, TensorLink
from ..client.worker import Worker
from ..config.cache import cache_folder
from ..errors import BadInput, ExitStatus, Refusal, Refused, WorkerError
from ..machine.resources import usable_cores
from ..models.graphs.graph_file import GraphFile
from ..models.graphs.stand_in import follow_data_links, read_stand_in
from ..models.graphs.work import NodeWork, weigh_nodes
from ..planning.budget import graph_bytes
from ..planning.target import reserve
from ..routes.resolve import ResolvedRoute, masked
from ..worker.wire import calls
from ..worker.wire.evidence import Evidence
from ..worker.wire.tensors import Array, Tensors, packed_size
from .placement import Placement, measure_placement
from .trace import measure_trace


class GraphSession:
    """A graph that has run once. `run` blocks, so that timing it measures nothing else."""

    placement: Placement
    outputs: Tensors
    """Of that first run, on `inputs`."""
    evidence: Evidence
    session_s: float
    warm_up_s: float

    def __init__(self, route: ResolvedRoute, graph: GraphFile, link: TensorLink) -> None:
        self.route, self.graph, self.inputs, self.link = route, graph, graph.inputs, link

    @classmethod
    async def open(cls, route: ResolvedRoute, graph: GraphFile, optimise: bool = True) -> Self:
        """Raises Refused if the graph does not fit or the provider cannot compile it."""
        if refusal := route.refusal or masked(route) or _wrong_format(route, graph):
            raise Refused(refusal)
        size = graph_bytes(
            graph.stored_bytes, packed_size(graph.inputs), route.spec.runtime_reserve
        )
        reservation = reserve(route, graph.path.name, size)
        owner: Worker | TensorLink | None = None
        try:
            owner = await Worker.start(route, f"{graph.backend}-graph", reservation)
            owner = await TensorLink.open(owner)
            session = cls(route, graph, owner)
            await session._load(optimise)
            await owner.worker.memory()  # Its own report corrects the reservation.
            return session
        except BaseException as error:
            if isinstance(error, WorkerError):
                error.exit_status = ExitStatus.REFUSED  # Nothing has run yet.
            if owner:
                await owner.close()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def times(self) -> RunTimes:
        """The `device_s` and `round_trip_s` of the latest run."""
        return self.link.times

    def run(
        self, inputs: Mapping[str, Array] | None = None, out: Mapping[str, Array] | None = None
    ) -> Tensors:
        """Run on `inputs`, or on the graph's own. `out` holds arrays to fill, not new ones."""
        return self.link.run(self.inputs if inputs is None else inputs, out)

    async def close(self) -> None:
        await self.link.close()

    async def _load(self, optimise: bool) -> None:
        route, graph, worker = self.route, self.graph, self.link.worker
        try:
            with _load_call(route, graph, optimise) as call:
                self.session_s = await worker.call(call)
            self.outputs = self.run()
        except WorkerError as error:
            if error.detail is None or not worker.is_usable:
                raise
            message = f"it cannot run {graph.path.name}. {error.detail}\n"
            remedy = "Change what the provider's message names, or choose another --route."
            raise Refused(route.refusing("provider_declined_graph", message, remedy)) from None
        self.warm_up_s = self.times.round_trip_s
        self.link.limit_calls("call_timeout")
        await self.link.share(packed_size(self.inputs), packed_size(self.outputs))
        self.placement = await self._measure()

    async def _measure(self) -> Placement:
        if self.graph.backend == "torch":
            return measure_trace(self.route, await self.link.worker.call(calls.GetTrace()))
        self.evidence = await self.link.worker.call(calls.GetEvidence())
        work = self._weigh(self.evidence)
        seen = measure_placement(self.route, self.evidence, work, self.graph.opset)
        if seen.fraction is None and any(node.multiply_adds is None for node in work):
            # A provider hides the shapes inside what it fuses. The plain CPU shows every one.
            try:
                async with await self.open(
                    self.route.as_judge(on_cpu=True), self.graph, optimise=False
                ) as plain:
                    work = self._weigh(plain.evidence)
            except (Refused, WorkerError):
                return seen
            return measure_placement(self.route, self.evidence, work, self.graph.opset)
        return seen

    def _weigh(self, evidence: Evidence) -> list[NodeWork]:
        model, _ = read_stand_in(self.graph.path, self.graph.shapes)
        kernels = evidence.kernels or []
        shapes = {kernel.name: kernel.output_shapes for kernel in kernels}
        return weigh_nodes(model, self.graph.shapes, shapes, Counter(it.name for it in kernels))


def _wrong_format(route: ResolvedRoute, graph: GraphFile) -> Refusal | None:
    if route.spec.backend == graph.backend:
        return None
    return route.refusing(
        "weight_format_unsupported",
        f"it does not run a graph in {graph.full_format}.",
        f"Choose a route whose name begins with {graph.backend}-.",
    )


@contextmanager
def _load_call(route: ResolvedRoute, graph: GraphFile, optimise: bool) -> Iterator[calls.LoadGraph]:
    path, threads = route.python.path_to(graph.path), route.settings.threads or usable_cores()
    if graph.backend == "torch":
        yield calls.LoadTorchGraph(route.provider_for_worker(), threads, path, graph.is_script)
        return
    compiled = cache_folder() / "compiled" / f"{graph.identity.digest[-16:]}{_suffix(graph)}"
    source = calls.GraphSource(path, graph.dims)
    model, differs = read_stand_in(graph.path, graph.shapes)
    with ExitStack() as stack:
        if differs:
            source.data_folder = route.python.path_to(follow_data_links(model, graph.path.parent))
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="edge-harness-"))
            stand_in = Path(folder, "stand-in.onnx")
            stand_in.write_bytes(model.SerializeToString())
            source.stand_in = route.python.path_to(stand_in)
        provider = route.provider_for_worker(compiled)
        yield calls.LoadOrtGraph(provider, threads, source, optimise, _profile_dir(route))


def _suffix(graph: GraphFile) -> str:
    """A provider compiles for one set of shapes."""
    return f"-{zlib.crc32(repr(sorted(graph.shapes.items())).encode()):08x}"


def _profile_dir(route: ResolvedRoute) -> str | None:
    if (folder := route.settings.profile_dir) is None:
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot make --profile-dir {folder} ({error.strerror}).") from None
    return route.python.path_to(folder)
