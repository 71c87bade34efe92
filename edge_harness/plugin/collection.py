"""Collect the built-in suites, and track the test files that pytest could not collect."""

import importlib
import re
import sys
import types
from collections.abc import Generator
from pathlib import Path

import pytest

from ..config.secrets import scrub_data, secret_values
from ..tables import as_message

UNCOLLECTED = pytest.StashKey[list[str]]()
"""The files whose tests are unknown: they failed to load, or were skipped, as by --lf."""
COLLECTED = pytest.StashKey[dict[str, pytest.Item]]()
"""Every test that was found, by id. --lf and a test id drop tests without calling any hook."""

_CRITERIA_PACKAGE = "edge_harness_criteria"
_FIXTURE = rb"\bedge_(?:cell|engine|graph|model|plan|record|route|settings|trial|window)\b"


class RunAborted(pytest.exit.Exception):  # type: ignore[misc,name-defined]
    """Ends the pytest session because of bad input."""

    def __init__(self, error: Exception) -> None:
        message = as_message(scrub_data(str(error), secret_values()))
        super().__init__(message, pytest.ExitCode.USAGE_ERROR)


def suite_folder(name: str) -> Path:
    """Return a built-in suite's folder, in the installed package or else in the checkout."""
    package = Path(__file__).parents[1]
    installed = package / "suites" / name
    return installed if installed.is_dir() else package.parent / name


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    config, excinfo = collector.config, getattr(getattr(report, "call", None), "excinfo", None)
    if excinfo and excinfo.errisinstance(RunAborted) and not hasattr(config, "workerinput"):
        raise excinfo.value  # pytest would report it as a broken test file, with exit status 2.
    tests = {each.nodeid: each for each in report.result if isinstance(each, pytest.Item)}
    config.stash.setdefault(COLLECTED, {}).update(tests)
    is_empty_file = isinstance(collector, pytest.File) and report.passed and not report.result
    if (
        report.failed
        or (report.skipped and _mentions_edge_fixture(collector.path))
        or (is_empty_file and config.getoption("lf", False))
    ):
        config.stash.setdefault(UNCOLLECTED, []).append(collector.nodeid)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    session: pytest.Session, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Add the built-in criteria. This hook runs first, so that -m and -k also filter them."""
    if session.config.getoption("edge_with_criteria"):
        folder = suite_folder("acceptance")
        # Import them in a separate package, because the user may also have a test_prompts.py.
        package = sys.modules[_CRITERIA_PACKAGE] = types.ModuleType(_CRITERIA_PACKAGE)
        package.__path__ = [str(folder)]
        for path in sorted({*folder.glob("test_*.py")} - {item.path for item in items}):
            pytest.register_assert_rewrite(name := f"{_CRITERIA_PACKAGE}.{path.stem}")
            module = pytest.Module.from_parent(session, path=path, nodeid=f"m0/{path.name}")
            module.obj = importlib.import_module(name)
            items += session.genitems(module)
    return (yield)


def _mentions_edge_fixture(path: Path) -> bool:
    files = path.rglob("*.py") if path.is_dir() else [path]
    return any(re.search(_FIXTURE, file.read_bytes()) for file in files)
