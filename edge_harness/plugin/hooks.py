"""The hooks that run in every pytest session: options, markers and parametrisation."""

import inspect
import warnings
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from ..config.settings import OPTIONS, Settings, pytest_flag
from ..errors import HarnessError
from .collection import RunAborted

if TYPE_CHECKING:
    from .run import PytestRun

RUN_PLUGIN = "edge_harness.run"

_MARKERS = {
    "m0": "an acceptance criterion for a model on a route",
    "startup": "the model is admitted by the planner and loads",
    "prompts": "each of twelve prompts streams at least 128 greedy tokens",
    "cancellation": "a cancelled request stops, and other requests are not affected",
    "parity": "the tokens equal the plain runtime's, and agree with the source model's",
    "placement": "at least the required fraction of the work runs on the route's device",
    "memory": "peak memory is within the budget, and the reservation is released",
    "accuracy": "the model keeps enough of the reference's score on the samples of --edge-data",
    "edge_benchmark(tolerates=())": "a benchmark, with a verdict separate from acceptance; "
    "the gate ignores the signals listed in tolerates",
    "soak": "a benchmark under sustained load for minutes; runs only on request",
    "capacity": "the search for the highest concurrency within the limits; runs only on request",
    "peers": "compares the harness itself with other tools",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group, defaults = parser.getgroup("edge-harness"), Settings()
    for name, option in OPTIONS.items():
        if option.group != "sampling":
            keywords = option.argparse_keywords(getattr(defaults, name))
            group.addoption(pytest_flag(name), dest=f"edge_{name}", **keywords)
    group.addoption(
        "--edge-with-criteria", action="store_true", help="also run the built-in criteria"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    # The harness installs pytest-asyncio, which would then warn in projects that do not use it.
    warnings.filterwarnings("ignore", 'The configuration option "asyncio_default_fixture_loop')
    for marker, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")


def pytest_sessionstart(session: pytest.Session) -> None:
    # With --require-route, the run must fail even if no test is collected.
    if session.config.getoption("edge_require_route"):
        current_run(session.config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "edge_route" not in metafunc.fixturenames:
        return
    run = current_run(metafunc.config)
    if "edge_cell" not in metafunc.fixturenames:
        metafunc.parametrize(
            "edge_route", run.cases.in_order, indirect=True, ids=str, scope="session"
        )
        return
    from ..bench.capacity import capacity_cells
    from ..bench.cells import cells_of

    is_soak = metafunc.definition.get_closest_marker("soak") is not None
    is_capacity = metafunc.definition.get_closest_marker("capacity") is not None
    cells = capacity_cells if is_capacity else partial(cells_of, to_soak=is_soak)
    try:
        pairs = [(key, cell) for key in run.cases.in_order for cell in cells(run.cases[key].route)]
    except HarnessError as error:
        run.abort(error)
    metafunc.parametrize("edge_route,edge_cell", pairs, indirect=True, ids=str, scope="session")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_pycollect_makeitem() -> Generator[None, Any, Any]:
    """Run async tests on the session's event loop, because the shared engine uses that loop."""
    collected = yield
    if isinstance(collected, list):
        collected = [item for item in collected if _is_wanted(item)]
    for item in collected if isinstance(collected, list) else [collected]:
        uses_route = isinstance(item, pytest.Function) and "edge_route" in item.fixturenames
        if uses_route and inspect.iscoroutinefunction(item.obj):
            item.add_marker(pytest.mark.asyncio(loop_scope="session"), append=False)
    return collected


def _is_wanted(item: object) -> bool:
    if not isinstance(item, pytest.Function) or "edge_route" not in item.fixturenames:
        return True
    from .recording.wanted import is_wanted

    return is_wanted(item, current_run(item.config).config)


def current_run(config: pytest.Config) -> "PytestRun":
    """Return the session's PytestRun, creating it on first use."""
    from ..routes.table import load_config
    from .run import PytestRun

    run: PytestRun | None = config.pluginmanager.get_plugin(RUN_PLUGIN)
    if run is None:
        given = {name: config.getoption(f"edge_{name}", None) for name in OPTIONS}
        try:
            run = PytestRun(load_config(given, pytest_flag))
        except HarnessError as error:
            raise RunAborted(error) from None
        config.pluginmanager.register(run, RUN_PLUGIN)
    return run
