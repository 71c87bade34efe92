"""The `edge_` fixtures. A test that uses any of them runs once for each case, and is recorded."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, cast

import pytest
import pytest_asyncio

from .hooks import current_run

if TYPE_CHECKING:
    from ..bench.cells import Cell
    from ..config.settings import Settings
    from ..gate.gate import Gate
    from ..planning.plan import Plan
    from ..routes.resolve import ResolvedRoute
    from ..sessions.text import TextEngine
    from ..tasks.task import Case
    from .measuring.ab import AbRunner
    from .measuring.graphs import GraphLoader
    from .recording.notes import Notes


@pytest.fixture(scope="session")
def edge_route(request: pytest.FixtureRequest) -> ResolvedRoute:
    """The route under test. If the route is unavailable, the test is skipped with the reason."""
    route = current_run(request.config).cases[request.param].route
    if route.reason:
        pytest.skip(route.reason)
    return route


@pytest.fixture(scope="session")
def edge_settings(edge_route: ResolvedRoute) -> Settings:
    """The route's settings, from the command line and the host profile."""
    return edge_route.settings


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def edge_trial(
    request: pytest.FixtureRequest, edge_route: ResolvedRoute
) -> AsyncIterator[Case]:
    """The case, which holds what its tests share: the plan, the engine and generated tokens."""
    run = current_run(request.config)
    case = next(each for each in run.cases.resolved.values() if each.route is edge_route)
    has_run = any(record.outcome != "skipped" for record in run.recorder.records)
    run.cases.check_settings(case, has_run)
    yield case
    await case.close()


@pytest.fixture(scope="session")
def edge_plan(edge_trial: Case) -> Plan | None:
    """The plan for the model on the route, admitted or refused."""
    return edge_trial.plan


@pytest_asyncio.fixture(loop_scope="session")
async def edge_engine(
    request: pytest.FixtureRequest, edge_trial: Case
) -> AsyncIterator[TextEngine]:
    """The loaded model. Requests that the test leaves running are cancelled."""
    run = current_run(request.config)
    await run.benchmarks.fit(edge_trial, request.node)
    engine = await edge_trial.engine()
    yield engine
    if not run.was_interrupted:
        await engine.cancel_unfinished()
        await edge_trial.raise_if_lost()


@pytest_asyncio.fixture(loop_scope="session")
async def edge_model(
    request: pytest.FixtureRequest, edge_trial: Case
) -> AsyncIterator[Callable[[Any], Awaitable[Any]]]:
    """The loaded model of any task. Call it with a picture, a text or audio, and await it."""
    run = current_run(request.config)
    await run.benchmarks.fit(edge_trial, request.node)
    yield await edge_trial.model()
    if not run.was_interrupted:
        await edge_trial.raise_if_lost()


@pytest.fixture
def edge_record(request: pytest.FixtureRequest, edge_route: ResolvedRoute) -> Notes:
    """A callable that adds evidence to the test's record. Its `metric` method adds samples."""
    return current_run(request.config).notes[request.node]


@pytest.fixture
def edge_window(request: pytest.FixtureRequest, edge_route: ResolvedRoute) -> Gate | None:
    """The gate with --clean-window, or else None. A test that uses this fixture is a benchmark."""
    return current_run(request.config).benchmarks.gate(edge_route)


@pytest.fixture(scope="session")
def edge_cell(request: pytest.FixtureRequest, edge_route: ResolvedRoute) -> Cell:
    """A cell of the sweep. The test runs once per cell, and `edge_engine` fits every cell."""
    return cast("Cell", request.param)


@pytest_asyncio.fixture(loop_scope="session")
async def edge_graph(edge_route: ResolvedRoute, edge_record: Notes) -> AsyncIterator[GraphLoader]:
    """An async function that loads a graph on the route, checks it and returns its session."""
    from .measuring.graphs import GraphLoader

    async with AsyncExitStack() as sessions:
        yield GraphLoader(edge_route, edge_record, sessions)


@pytest.fixture
def edge_ab(
    request: pytest.FixtureRequest, edge_route: ResolvedRoute, edge_record: Notes
) -> AbRunner:
    """An async function that measures two variations of the case in pairs, as `ab` does."""
    from .measuring.ab import AbRunner

    run = current_run(request.config)
    case = {} if run.config.has_pipeline else {"route": edge_route.name}
    if run.config.models[edge_route.name][1:]:
        case["model"] = edge_route.settings.model
    return AbRunner(run.config, case, run.recorder, edge_record)
