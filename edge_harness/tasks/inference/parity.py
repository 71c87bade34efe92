"""Check that a model's error is only rounding: each graph on the CPU, then against the source.

A quantised model's answers cannot show that, so its graphs are compared with their float32
graphs, and the answers of those with the reference's.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import BadInput, Unverified
from ...models.graphs.graph_file import GraphFile
from ...models.graphs.inputs import read_npz
from ...models.graphs.options import GraphOptions
from ...routes.resolve import ResolvedRoute
from ...worker.wire.tensors import Tensors
from ..checks import ParityCheck
from ..graph.comparison import compare
from ..graph.place import read_reference
from ..graph.rounding import without_proof
from ..outputs import OutputCheck, badness, worst_checks
from ..outputs.check import is_discrete
from .counterparts import counterparts, with_names


@dataclass
class InferenceParity(ParityCheck):
    outputs: list[tuple[str, OutputCheck]] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    """The outputs of a quantised graph that its float32 graph lacks, such as a pooled vector."""

    def add(self, against: str, checks: list[OutputCheck]) -> None:
        self.outputs += [(against, check) for check in checks]
        self.unverified += [f"{check}." for check in checks if check.ok is None]

    def add_worst(self, against: str, samples: list[list[OutputCheck]]) -> None:
        """Add each output's worst result over the samples."""
        self.add(against, worst_checks(samples))

    def add_unmatched(self, samples: list[list[OutputCheck]]) -> None:
        """Add the checks of a quantised model's own answers. Rounding alone can fail those."""
        why = f"only the model has {self.unmatched[0]}; give its float ONNX file as --reference"
        reason = f"which may be rounding or damage, because {why}"
        checks = (it for each in samples for it in each)
        proven = [
            without_proof(it, why) if it.ok else replace(it, ok=None, reason=reason)
            for it in checks
        ]
        self.add_worst("the reference", [proven])

    def output_checks(self) -> list[tuple[str, OutputCheck]]:
        return self.outputs

    def __str__(self) -> str:
        """Describe the worst output of each comparison. A decoder has dozens."""
        worst = dict(sorted(self.outputs, key=lambda it: badness(it[1])))
        return "\n".join(f"{worst[name]}, against {name}" for name in dict(self.outputs))


async def compare_graph(
    parity: InferenceParity,
    route: ResolvedRoute,
    name: str,
    path: Path,
    float_path: Path | None,
    recorded: Path,
) -> None:
    """Compare the graph's last call in the folder `recorded` with the same call on the CPU."""
    if not (call := last_call(recorded, name)):
        raise Unverified(f"The first sample did not make the {name} graph run.")
    inputs, outputs = call
    graph, reference = GraphFile(path, GraphOptions(), inputs), None
    if float_path and graph.is_quantised:
        names = counterparts(float_path, path, outputs)
        alike = {key: outputs[key] for key in names.values()}
        parity.unmatched += [
            key for key, it in outputs.items() if key not in alike and not is_discrete(it)
        ]
        if alike:
            try:
                reference = read_reference(with_names(float_path, graph, names, recorded), graph)
            except BadInput as error:
                raise Unverified(f"The source's export is not like {path.name}: {error}") from None
            outputs = alike
    seen = await compare(route, graph, reference, [outputs], lambda _: 0.0)
    against = f"the {name} in float32" if reference else f"the {name} on {seen.compared_with}"
    # A graph with branches can leave some outputs empty, and so does its reference.
    unused = {key for key, it in outputs.items() if not it.size}
    used = [it for it in seen.outputs if it.name not in unused or it.ok is False]
    parity.add(against, used or seen.outputs)


def last_call(recorded: Path, name: str) -> tuple[Tensors, Tensors] | None:
    """Return the inputs and the outputs of the graph's last call in the folder, if it has one."""
    if not (calls := sorted(recorded.glob(f"{name}-[0-9]*-inputs.npz"))):
        return None
    outputs = read_npz(calls[-1].with_name(calls[-1].name.replace("-inputs.", "-outputs.")))
    return {key: array for call in calls for key, array in read_npz(call).items()}, outputs
