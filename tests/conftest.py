import asyncio
import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from edge_harness import open_engine
from edge_harness.config.cache import CACHE_VARIABLE, cache_folder
from edge_harness.machine.resources import usable_cores
from edge_harness.routes.registry import installed_routes

from .support import fork_server, forked_worker
from .support.models import write_checkpoint

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")

# The tests start hundreds of interpreters, and each would compile the harness again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A background job can inherit an ignored SIGINT or SIGHUP, and the harness would inherit that too.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

USERS_CACHE = cache_folder()
FAULTY_WORKER = Path(__file__).parent / "support" / "faulty_worker.py"


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Run all of tests/ in two processes per core unless -n is given: many tests wait."""
    is_whole = [Path(each).name for each in config.args] == ["tests"]
    if is_whole and config.option.numprocesses is None and not hasattr(config, "workerinput"):
        config.option.numprocesses, config.option.dist = min(2 * usable_cores(), 8), "worksteal"
    return (yield)


def pytest_configure(config):
    """Divide the cores among the -n processes, because runtimes' threads spin while they wait."""
    if (worker := getattr(config, "workerinput", None)) and sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        first = int(worker["workerid"].removeprefix("gw")) % len(cores)
        os.sched_setaffinity(0, cores[first :: worker["workercount"]])


def pytest_collection_finish():
    """Exempt the collected tests from garbage collection, which each inner pytest run forces."""
    gc.freeze()


@pytest.fixture(scope="session")
def forked_helpers():
    """Return the variables that make the reference and the exporter start from a fork."""
    variables = ("EDGE_HARNESS_WORKER_REFERENCE", "EDGE_HARNESS_WORKER_EXPORT")
    with fork_server.serving():
        yield dict.fromkeys(variables, forked_worker.__file__)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path, forked_helpers):
    """Hide the developer's profile, history, overrides and exports from the test."""
    for name in [
        name for name in os.environ if name.startswith(("EDGE_HARNESS_", "PYTEST_XDIST_"))
    ]:
        monkeypatch.delenv(name)
    for name, script in forked_helpers.items():
        monkeypatch.setenv(name, script)
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def users_cache(monkeypatch):
    """Use the developer's cache, so that the real model's export is kept between runs."""
    monkeypatch.setenv(CACHE_VARIABLE, str(USERS_CACHE))
    # An environment that `setup` built in that cache must not replace this interpreter.
    for route in installed_routes().values():
        monkeypatch.setenv(route.variable("PYTHON"), sys.executable)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def tiny_model(request, tiny_checkpoint, tmp_path_factory):
    """Export the tiny checkpoint. The result runs on real ONNX Runtime in milliseconds."""

    async def export():
        async with open_engine(route="ort-cpu", model=tiny_checkpoint) as engine:
            return Path(engine.loading.call.graph).parent

    own = tmp_path_factory.getbasetemp()
    shared = (own.parent if hasattr(request.config, "workerinput") else own) / "tiny-model"
    shared = Path(os.environ.get("EDGE_TEST_TINY_MODEL", shared))  # Shared by several pytest runs.
    with FileLock(f"{shared}.lock"), pytest.MonkeyPatch.context() as patch:
        if not shared.exists():
            patch.setenv(CACHE_VARIABLE, str(cache := tmp_path_factory.mktemp("cache")))
            patch.chdir(cache)
            shutil.move(asyncio.run(export()), shared)
    return shared


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "模型 copy")


@pytest.fixture
def inject(monkeypatch):
    """Give `ort-cpu` a worker with the named faults of support/faulty_worker.py."""

    def use(*faults):
        monkeypatch.setenv("EDGE_HARNESS_WORKER_ORT_CPU", str(FAULTY_WORKER))
        monkeypatch.setenv("EDGE_HARNESS_FAULTS", ",".join(faults))

    return use


@pytest.fixture
def open_tiny(tiny_model):
    return lambda **settings: open_engine(**{"route": "ort-cpu", "model": tiny_model, **settings})
