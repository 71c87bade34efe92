"""Run a graph's references on the CPU, and compare the device's outputs with theirs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...errors import Refused, WorkerError
from ...models.graphs.graph_file import GraphFile
from ...models.graphs.quantised.unrounding import UnknownQuantisation
from ...routes.resolve import ResolvedRoute
from ...sessions.graph import GraphSession
from ...worker.wire.tensors import Tensors
from ..outputs import OutputCheck, least_snr_db
from .expected import Expected, with_scores
from .rounding import RoundingBounds, check_rounded, run_unrounded, without_proof


@dataclass(frozen=True)
class Comparison:
    compared_with: str
    outputs: list[OutputCheck]
    cpu_s: float | None
    """The graph's time on the CPU provider, if the device is another one."""


async def compare(
    route: ResolvedRoute,
    graph: GraphFile,
    reference: GraphFile | None,
    runs: list[Tensors],
    time: Callable[[GraphSession], float],
) -> Comparison:
    """Compare each of the device's `runs` with the reference, or with the graph on the CPU."""
    cpu = route.as_reference(on_cpu=True)
    cpu = replace(cpu, settings=replace(cpu.settings, mask=(), profile_dir=None))
    # On the CPU itself, the optimised graph is compared with the unoptimised graph.
    optimise = not route.uses_cpu_provider
    unoptimised = not optimise and route.spec.backend.graph_session().has_optimiser
    name = "the CPU provider" + (", unoptimised" if unoptimised else "")
    if graph.is_random:
        graph, unprofiled = graph.with_fixed_noise(), replace(route.settings, profile_dir=None)
        async with await GraphSession.open(replace(route, settings=unprofiled), graph) as session:
            runs = [session.outputs, session.run()]

    own, cpu_s, varying, why_not = None, None, set[str](), ""
    if optimise or not reference or graph.is_quantised:
        try:
            async with await GraphSession.open(cpu, with_scores(graph), optimise) as session:
                own, varying = Expected.of(graph, session.outputs), _varying(session)
                cpu_s = time(session) if optimise else None
        except (Refused, WorkerError) as error:
            why_not = f"the CPU cannot run the graph ({str(error).splitlines()[0]})"
    if reference:
        reference = reference.with_fixed_noise() if reference.is_random else reference
        async with await GraphSession.open(cpu, with_scores(reference)) as session:
            expected, varying = Expected.of(reference, session.outputs), _varying(session)
        name = str(reference.path)
        checks = await _against_reference(route, cpu, graph, reference, runs, expected, own)
    elif own:
        least_db = least_snr_db(route, *graph.precisions)
        checks = [own.check(run, least_db, graph.is_quantised) for run in runs]
    else:
        checks = [[OutputCheck(it, None, reason=f"{why_not}; give --reference") for it in runs[0]]]

    random = "the reference gives other values on each run; make its noise an input"
    worst = [min(each, key=_rank) for each in zip(*checks, strict=True)]
    worst = [
        OutputCheck(it.name, None, reason=random) if it.name in varying else it for it in worst
    ]
    return Comparison(name, worst, cpu_s)


async def _against_reference(
    route: ResolvedRoute,
    cpu: ResolvedRoute,
    graph: GraphFile,
    reference: GraphFile,
    runs: list[Tensors],
    expected: Expected,
    own: Expected | None,
) -> list[list[OutputCheck]]:
    async def run_on_cpu(variant: GraphFile) -> Tensors:
        async with await GraphSession.open(cpu, variant, optimise=False) as session:
            return session.outputs

    why = "the reference is quantised" if reference.is_quantised else "the CPU cannot run the graph"
    if graph.is_quantised and own and not reference.is_quantised:
        try:
            unrounded = await run_unrounded(graph, reference, run_on_cpu)
        except UnknownQuantisation as error:
            why = str(error)
        else:
            bounds = RoundingBounds(
                least_snr_db(cpu, reference.format),
                least_snr_db(route, *graph.precisions),
                least_snr_db(route),
            )
            own = replace(expected, outputs=own.outputs, rankings=own.rankings)
            return [check_rounded(run, own, unrounded, expected, bounds) for run in runs]
    least_db = least_snr_db(route, *graph.precisions, *reference.precisions)
    quantised = graph.is_quantised or reference.is_quantised
    checks = [expected.check(run, least_db, quantised) for run in runs]
    return [[without_proof(it, why) for it in each] for each in checks] if quantised else checks


def _varying(session: GraphSession) -> set[str]:
    """Return the outputs that change between runs by more than the order of a sum explains."""
    first = session.outputs
    return {
        name
        for name, again in session.run().items()
        if again.shape != first[name].shape
        or not np.allclose(again, first[name], rtol=1e-3, atol=1e-5, equal_nan=True)
    }


def _rank(check: OutputCheck) -> int:
    return (False, None, True).index(check.ok)
