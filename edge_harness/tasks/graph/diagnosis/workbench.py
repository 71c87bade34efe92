"""What every search works with: the graphs, the samples and the two workers."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from ....errors import BadInput
from ....models.graphs.cutting import Cone, Cuttable, move_weights
from ....models.graphs.graph_file import GraphFile
from ....models.graphs.rewrite import follow_data_links, rewrite
from ....models.graphs.variants import fix_noise
from ....sessions.cuts import CutSession
from ....worker.wire.tensors import Tensors
from ...outputs import OutputCheck, worst_checks
from ..expected import Expected
from .findings import Fault
from .values import Values


@dataclass(frozen=True)
class PreparedGraph:
    """A graph file, ready to be cut."""

    file: GraphFile
    graph: Cuttable

    @classmethod
    def read(cls, file: GraphFile, weights: Path) -> "PreparedGraph":
        model = rewrite(file.read(), {})[0]
        names = (name for node in model.graph.node for name in (*node.input, *node.output))
        if not all(isinstance(it, str) for it in names):  # Protobuf returns invalid UTF-8 as bytes.
            raise BadInput(f"A tensor's name in {file.path} is not UTF-8. Export the graph again.")
        try:
            model = move_weights(model, follow_data_links(model, file.path.parent), weights)
        except (onnx.checker.ValidationError, ValueError) as error:
            problem = f"Cannot read the weights of {file.path} ({error})."
            raise BadInput(f"{problem} Keep them as plain files in the graph's folder.") from None
        if file.is_random:
            fix_noise(model)
            model = rewrite(model, {})[0]
        return cls(file, Cuttable(model, weights.parent, file.inputs))

    async def expected(self, values: Values) -> Expected:
        names = [*self.graph.outputs, *(it for it, _ in self.file.ranked_outputs.values())]
        file = self.file.with_inputs(values.load(self.file.inputs))
        return Expected.of_tensors(file, self.graph.outputs, await values.get(names))


@dataclass(frozen=True, eq=False)
class GraphSample:
    name: str | None
    on_cpu: Values
    """The graph's tensors on the CPU, unoptimised."""
    of_reference: Values | None

    @property
    def inputs(self) -> Tensors:
        return self.on_cpu.load(sorted(self.on_cpu.graph.fed))


@dataclass(frozen=True)
class FaultCut:
    """A fault with the cut that shows it, for a reproducer."""

    fault: Fault
    graph: Cuttable
    cone: Cone
    session: CutSession
    tensors: Callable[[], Tensors]
    """Loads the cut's inputs and its right outputs."""


@dataclass
class Workbench:
    own: PreparedGraph
    reference: PreparedGraph | None
    device: CutSession
    cpu: CutSession
    samples: list[GraphSample] = field(default_factory=list)
    first_outputs: Tensors = field(default_factory=dict)
    """The outputs of the device's first run of the whole graph."""
    runs: int = 1
    """How often the device runs each cut. A provider may be right only the first time."""

    def add_sample(self, name: str | None, inputs: Tensors) -> None:
        other = None
        if side := self.reference:
            other = Values(side.graph, self.cpu, side.file.in_own_types(inputs))
        self.samples.append(GraphSample(name, Values(self.own.graph, self.cpu, inputs), other))

    async def run_on_device(self, cut: onnx.ModelProto, values: Tensors) -> Tensors:
        for _ in range(self.runs - 1):
            await self.device.run(cut, values)
        return await self.device.run(cut, values)

    async def expected(self, sample: GraphSample, of_reference: bool) -> Expected:
        if of_reference and self.reference and sample.of_reference:
            return await self.reference.expected(sample.of_reference)
        return await self.own.expected(sample.on_cpu)


@dataclass(frozen=True)
class Goal:
    """What the graph's outputs must match, and how closely."""

    of_reference: bool
    least_db: float
    is_quantised: bool
    checks_parts: bool = True
    """Whether each row and top-1 result counts too. Honest rounding can spoil one of those."""

    async def check(
        self, bench: Workbench, sample: GraphSample, seen: Tensors
    ) -> list[OutputCheck]:
        expected = await bench.expected(sample, self.of_reference)
        shared = (name for name in seen if name in expected.outputs)
        checks = [expected.check_one(it, seen, self.least_db, self.is_quantised) for it in shared]
        return [replace(self._relaxed(it), sample=sample.name) for it in checks]

    def _relaxed(self, check: OutputCheck) -> OutputCheck:
        if self.checks_parts or check.snr_db is None or check.snr_db < self.least_db:
            return check
        return replace(check, ok=True, reason=None)

    async def check_all(
        self,
        bench: Workbench,
        run: Callable[[GraphSample], Awaitable[Tensors]],
        samples: Iterable[GraphSample],
        stop_if_wrong: bool = False,
    ) -> list[OutputCheck]:
        """Return each output's worst result over the samples."""
        results: list[Sequence[OutputCheck]] = []
        for sample in samples:
            results.append(await self.check(bench, sample, await run(sample)))
            if stop_if_wrong and any(it.ok is False for it in results[-1]):
                break
        return worst_checks(results)


def whole(graph: Cuttable) -> Cone:
    return graph.cone(graph.outputs, lambda _: False)
