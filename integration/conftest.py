"""Tests against real runtimes and servers, in the environments that .ci/envs/*.sh build."""

import functools
import os
import subprocess
from pathlib import Path

import pytest

from edge_harness.config.cache import CACHE_VARIABLE
from edge_harness.routes.registry import installed_routes
from tests.conftest import (
    forked_helpers,
    isolated,
    pytest_collection_finish,
    pytest_configure,
    tiny_checkpoint,
    tiny_model,
    users_cache,
)
from tests.support import forked_worker
from tests.support.commands import harness

from .servers import llama_server, vllm_server

__all__ = [
    "forked_helpers",
    "isolated",
    "llama_server",
    "pytest_collection_finish",
    "pytest_configure",
    "tiny_checkpoint",
    "tiny_model",
    "users_cache",
    "vllm_server",
]

ENVIRONMENTS = Path(os.environ.get("EDGE_TEST_ENVS", ".ci/built")).absolute()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the server and vLLM tests in one process, and likewise tests that share a cache.

    The largest groups start first. The catalogue's short tests come last, and fill the gaps.
    """
    items.sort(key=lambda item: item.path.parent.name == "catalogue")
    for item in items:
        if item.path.name in ("test_servers.py", "test_vllm.py", "test_window.py"):
            item.add_marker(pytest.mark.xdist_group("servers"))
        elif item.path.name == "test_real_gguf.py":  # The longest test must not start last.
            item.add_marker(pytest.mark.xdist_group("test_llamacpp"))
        elif "users_cache" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("cache"))
        elif item.path.parent.name != "catalogue":
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(scope="session")
def built():
    def folder_of(name):
        folder = ENVIRONMENTS / name
        if not folder.is_dir():
            pytest.fail(f"Build it first: .ci/envs/{name}.sh {folder}", pytrace=False)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def set_up_once():
    """Return a function that runs `edge-harness setup` for a route. The result is cached."""

    @functools.cache
    def interpreter_of(route):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(CACHE_VARIABLE, str(ENVIRONMENTS / "routes"))
            patch.setenv("PIP_NO_COMPILE", "0")  # pip reads 0 here as "on".
            ran = harness("setup", route)
        assert ran.status == 0, ran.stderr
        return ran.json["interpreter"]

    return interpreter_of


@pytest.fixture
def set_up(set_up_once, monkeypatch):
    """Return a function that makes the named route use the interpreter that `setup` built."""
    return lambda route: monkeypatch.setenv(
        installed_routes()[route].variable("PYTHON"), set_up_once(route)
    )


@pytest.fixture
def forked_torch(isolated, monkeypatch):
    """Fork the workers of `torch-cpu` too. test_vllm.py starts them as a user's run does."""
    monkeypatch.setenv("EDGE_HARNESS_WORKER_TORCH_CPU", forked_worker.__file__)


@pytest.fixture
def wine(isolated, built, monkeypatch):
    """Set Wine's environment variables, and return the path of a Windows Python."""
    folder = built("windows-python")
    listing = ["bash", "-c", 'set -a; . "$0"; env -0', folder / "env.sh"]
    for variable in subprocess.check_output(listing, text=True).split("\0")[:-1]:
        monkeypatch.setenv(*variable.split("=", 1))
    return folder / "python" / "python.exe"
