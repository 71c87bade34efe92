"""Collect the built-in suites, and track the test files that pytest could not collect."""

import importlib
import re
import sys
import types
from collections.abc import Generator
from pathlib import Path

import pytest

UNCOLLECTED = pytest.StashKey[list[str]]()
"""The files that failed to load, or that use an `edge_` fixture and skipped themselves."""

_CRITERIA_PACKAGE = "edge_harness_criteria"
_FIXTURE = rb"\bedge_(?:cell|engine|graph|plan|record|route|settings|trial|window)\b"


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
    if report.failed or (report.skipped and _mentions_edge_fixture(collector.path)):
        collector.config.stash.setdefault(UNCOLLECTED, []).append(collector.nodeid)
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
