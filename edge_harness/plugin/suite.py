"""Run a built-in suite for the CLI, ignoring the user's pytest configuration."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from ..results.record import Kind
from ..routes.table import Config
from .collection import suite_folder
from .hooks import RUN_PLUGIN
from .run import PytestRun

_ARGUMENTS = (
    *("--disable-plugin-autoload", "--noconftest", "--import-mode=importlib"),
    *("-p", "no:cacheprovider", "-p", "pytest_asyncio.plugin", "-p", "edge_harness.plugin"),
    *("--config-file", str(Path(__file__).with_name("suite.ini"))),
)


@dataclass(eq=False)
class _Starter:
    """A pytest plugin that registers the run and notices collection errors."""

    run: PytestRun
    collection_failed: bool = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.collection_failed |= report.failed

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(self.run, RUN_PLUGIN)


def run_suite(kind: Kind, config: Config) -> PytestRun:
    """Run the acceptance suite or the benchmarks in this process, and return the finished run."""
    folder = suite_folder("acceptance" if kind == "criterion" else "benchmarks")
    for variable in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(variable, None)
    run = PytestRun(config, from_command=kind)
    starter = _Starter(run)
    with tempfile.TemporaryDirectory(prefix="edge-harness-") as storage:
        arguments = [str(folder)]
        if kind == "benchmark":
            arguments = [str(folder / f"test_{each}.py") for each in config.settings.benchmarks]
            # Stop pytest-benchmark from creating a .benchmarks folder and printing a second table.
            arguments += ["-p", "pytest_benchmark.plugin", "--benchmark-quiet"]
            arguments.append(f"--benchmark-storage={storage}")
        status = pytest.main([*arguments, f"--rootdir={folder}", *_ARGUMENTS], [starter])
    if run.error:
        raise run.error
    if status == pytest.ExitCode.INTERRUPTED and not starter.collection_failed:
        raise KeyboardInterrupt
    if status == pytest.ExitCode.INTERNAL_ERROR or not run.scoreboard.results:
        raise RuntimeError(f"pytest could not run {folder}: {status!r}")
    return run
