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
from ..outputs import OutputCheck, least_snr_db, worst_checks
from .expected import Expected, with_scores
from .rounding import RoundingBounds, check_rounded, run_unrounded, without_proof


@dataclass(frozen=True)
class Comparison:
    compared_with: str
    outputs: list[OutputCheck]
    cpu_s: float | None
    """The graph's time on the CPU provider, if the device is another one."""


@dataclass(frozen=True)
class Answered:
    """One sample, with the outputs of each of the device's runs on it."""

    name: str | None
    inputs: Tensors
    runs: list[Tensors]


async def compare(
    route: ResolvedRoute,
    graph: GraphFile,
    reference: GraphFile | None,
    runs: list[Tensors],
    time: Callable[[GraphSession], float],
) -> Comparison:
    """Compare each of the device's `runs` with the reference, or with the graph on the CPU."""
    return await compare_samples(
        route, graph, reference, [Answered(None, graph.inputs, runs)], time
    )


async def compare_samples(
    route: ResolvedRoute,
    graph: GraphFile,
    reference: GraphFile | None,
    samples: list[Answered],
    time: Callable[[GraphSession], float],
) -> Comparison:
    """Return each output's worst result over samples of the graph's own shapes."""
    cpu = route.as_reference(on_cpu=True)
    cpu = replace(cpu, settings=replace(cpu.settings, mask=(), profile_dir=None))
    # On the CPU itself, the optimised graph is compared with the unoptimised graph.
    optimise = not route.uses_cpu_provider
    unoptimised = not optimise and route.spec.backend.graph_session().has_optimiser
    name = "the CPU provider" + (", unoptimised" if unoptimised else "")
    if graph.is_random:
        graph, unprofiled = graph.with_fixed_noise(), replace(route.settings, profile_dir=None)
        async with await GraphSession.open(replace(route, settings=unprofiled), graph) as session:
            samples = [
                replace(it, runs=[_outputs(session, it), session.run(it.inputs)]) for it in samples
            ]

    own, cpu_s, varying, why_not = None, None, set[str](), ""
    if optimise or not reference or graph.is_quantised:
        try:
            async with await GraphSession.open(cpu, with_scores(graph), optimise) as session:
                own, varying = _expected(session, graph, samples), _varying(session)
                cpu_s = time(session) if optimise else None
        except (Refused, WorkerError) as error:
            why_not = f"the CPU cannot run the graph ({str(error).splitlines()[0]})"
    if reference:
        reference = reference.with_fixed_noise() if reference.is_random else reference
        async with await GraphSession.open(cpu, with_scores(reference)) as session:
            expected, varying = _expected(session, reference, samples), _varying(session)
        name = str(reference.path)
        check = await _against_reference(route, cpu, graph, reference, samples, expected, own)
    else:
        least_db, reason = least_snr_db(route, *graph.precisions), f"{why_not}; give --reference"

        def check(number: int, run: Tensors) -> list[OutputCheck]:
            if not own:
                return [OutputCheck(it, None, reason=reason) for it in run]
            return own[number].check(run, least_db, graph.is_quantised)

    random = "the reference gives other values on each run; make its noise an input"
    worst = worst_checks(
        [replace(it, sample=sample.name) for it in check(number, run)]
        for number, sample in enumerate(samples)
        for run in sample.runs
    )
    worst = [
        OutputCheck(it.name, None, reason=random) if it.name in varying else it for it in worst
    ]
    return Comparison(name, worst, cpu_s)


async def _against_reference(
    route: ResolvedRoute,
    cpu: ResolvedRoute,
    graph: GraphFile,
    reference: GraphFile,
    samples: list[Answered],
    expected: list[Expected],
    own: list[Expected] | None,
) -> Callable[[int, Tensors], list[OutputCheck]]:
    """Return a function that takes a sample's index and its outputs, and checks those outputs."""

    async def run_on_cpu(variant: GraphFile) -> list[Expected]:
        async with await GraphSession.open(cpu, variant, optimise=False) as session:
            return _expected(session, graph, samples)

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
            pairs = zip(expected, own, strict=True)
            files = [
                replace(it, outputs=file.outputs, rankings=file.rankings) for it, file in pairs
            ]
            return lambda at, run: check_rounded(
                run, files[at], unrounded[at], expected[at], bounds
            )
    least_db = least_snr_db(route, *graph.precisions, *reference.precisions)
    if graph.is_quantised or reference.is_quantised:
        return lambda at, run: [
            without_proof(it, why) for it in expected[at].check(run, least_db, quantised=True)
        ]
    return lambda at, run: expected[at].check(run, least_db, quantised=False)


def _outputs(session: GraphSession, sample: Answered) -> Tensors:
    """Only a folder's samples have names. Any other is the one that the session has run."""
    if sample.name is None:
        return session.outputs
    return session.run(session.graph.in_own_types(sample.inputs))


def _expected(session: GraphSession, graph: GraphFile, samples: list[Answered]) -> list[Expected]:
    return [
        Expected.of(graph.with_inputs(graph.in_own_types(it.inputs)), _outputs(session, it))
        for it in samples
    ]


def _varying(session: GraphSession) -> set[str]:
    """Return the outputs that change between runs by more than the order of a sum explains."""
    first = session.outputs
    return {
        name
        for name, again in session.run().items()
        if again.shape != first[name].shape
        or not np.allclose(again, first[name], rtol=1e-3, atol=1e-5, equal_nan=True)
    }
