"""The implementation of the `edge_graph` fixture."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ...config.settings import parse_given
from ...errors import BadInput, Refused, Unverified
from ...models.graphs.graph_file import GraphFile
from ...models.graphs.options import GraphOptions
from ...routes.resolve import ResolvedRoute
from ...sessions.graph import GraphSession
from ...tasks.graph.place import GraphReport, admit, read_reference, time_and_compare
from ...worker.wire.tensors import Array
from ..recording.notes import Notes

_FIXED_BY_THE_RUN = {"route", "device", "prefer", "allow_emulated", "provider_dir", "host_profile"}


@dataclass(frozen=True)
class GraphLoader:
    route: ResolvedRoute
    notes: Notes
    sessions: AsyncExitStack

    async def __call__(
        self,
        path: str | Path,
        inputs: Mapping[str, Array] | str | Path | None = None,
        reference: str | Path | None = None,
        **settings: object,
    ) -> GraphSession:
        """Load and check a graph as `edge-harness place` does. Raise unless every check passes."""
        for name in _FIXED_BY_THE_RUN & settings.keys():
            raise BadInput(f'edge_graph cannot change "{name}". Pass it to pytest instead.')
        given = parse_given(settings, str)
        given.pop("model", None)  # A graph needs no text model.
        route = replace(self.route, settings=replace(self.route.settings, **given))
        self.notes.graph = self.notes.graph or Path(path).name
        graph = GraphFile(Path(path), GraphOptions.of(route.settings), inputs)
        other = read_reference(Path(reference), graph) if reference else None
        report = GraphReport(graph.identity, graph.free_sizes)
        if session := await admit(route, graph, report):
            await time_and_compare(await self.sessions.enter_async_context(session), other, report)
        summary = f"{graph.path.name}: {report.placement}" if report.placement else None
        self.notes(graphs=[*self.notes.evidence.get("graphs", []), report], summary=summary)

        if session is None:
            refused = Refused(*report.refusals)
            raise Unverified(str(refused)) if refused.code == "placement_unverified" else refused
        if wrong := report.wrong_outputs():
            raise AssertionError(
                f"Differs from {report.compared_with}: {'; '.join(map(str, wrong))}"
            )
        if unchecked := report.unchecked_outputs():
            raise Unverified(str(unchecked[0]))
        return session
