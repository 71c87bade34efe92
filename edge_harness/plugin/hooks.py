"""Options, markers, and the moment at which a run turns out to need the harness."""

import inspect
import warnings
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from ..config.settings import OPTIONS, Settings, pytest_flag
from ..errors import HarnessError

if TYPE_CHECKING:
    from .run import PytestRun

RUN_PLUGIN = "edge_harness.run"

_MARKERS = {
    "m0": "the acceptance of a model on a route: the six criteria below",
    "startup": "planning ends in a plan or a refusal with a remedy, and the model loads",
    "prompts": "each of twelve prompts streams at least 128 greedy tokens",
    "cancellation": "a cancelled request is seen to stop, and harms no other",
    "parity": "the tokens equal the plain runtime's, and agree with the source model's",
    "placement": "enough of the measured work runs on the route's device",
    "memory": "the measured peak is within the budget, and the reservation is returned",
    "edge_benchmark(tolerates=())": "recorded as a benchmark, with a verdict apart from the "
    "criteria's; the signals that it tolerates do not spoil its window",
    "soak": "holds a load for minutes, and runs only on request",
    "peers": "compares the harness itself with other tools",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group, defaults = parser.getgroup("edge-harness"), Settings()
    for name, option in OPTIONS.items():
        if option.group != "sampling":
            keywords = option.argparse_keywords(getattr(defaults, name))
            group.addoption(pytest_flag(name), dest=f"edge_{name}", **keywords)
    group.addoption(
        "--edge-with-criteria", action="store_true", help="add the six criteria to your own tests"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    # pytest-asyncio came with the harness, and would warn in every project that does not use it.
    warnings.filterwarnings("ignore", 'The configuration option "asyncio_default_fixture_loop')
    for marker, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")


def pytest_sessionstart(session: pytest.Session) -> None:
    if session.config.getoption("edge_require_route"):  # It must fail even if nothing is collected.
        current_run(session.config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "edge_route" not in metafunc.fixturenames:
        return
    run = current_run(metafunc.config)
    if "edge_cell" not in metafunc.fixturenames:
        metafunc.parametrize("edge_route", run.case_keys, indirect=True, ids=str, scope="session")
        return
    from ..bench.cells import cells_of

    soaks = metafunc.definition.get_closest_marker("soak") is not None
    try:
        pairs = [(key, it) for key in run.case_keys for it in cells_of(run.case(key).route, soaks)]
    except HarnessError as error:
        run.abort(error)
    metafunc.parametrize(
        ("edge_route", "edge_cell"), pairs, indirect=True, ids=str, scope="session"
    )


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_pycollect_makeitem() -> Generator[None, Any, Any]:
    """Put async tests on the session's event loop, which the shared engine belongs to."""
    made = yield
    for item in made if isinstance(made, list) else [made]:
        uses_route = isinstance(item, pytest.Function) and "edge_route" in item.fixturenames
        if uses_route and inspect.iscoroutinefunction(item.obj):
            item.add_marker(pytest.mark.asyncio(loop_scope="session"), append=False)
    return made


def current_run(config: pytest.Config) -> "PytestRun":
    """The run, which starts when it is first asked for."""
    from ..routes.table import load_config
    from .run import PytestRun

    run: PytestRun | None = config.pluginmanager.get_plugin(RUN_PLUGIN)
    if run is None:
        given = {name: config.getoption(f"edge_{name}", None) for name in OPTIONS}
        try:
            run = PytestRun(load_config(given, pytest_flag))
        except HarnessError as error:
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
        config.pluginmanager.register(run, RUN_PLUGIN)
    return run
