"""A pytest plugin that logs which tests make which lines of acceptance/ raise.

.ci/disable_checks.py reads the log. Only runs in the test's own process are seen, as with
`commands.harness`.
"""

import json
import time
import traceback
from pathlib import Path

import pytest

ACCEPTANCE = Path(__file__).parents[2] / "acceptance"


class RaisingLines:
    """A plugin for the pytest run that the harness starts inside a test."""

    def __init__(self):
        self.lines = []

    def pytest_runtest_makereport(self, call):
        if call.excinfo:
            frame = traceback.extract_tb(call.excinfo.tb)[-1]
            if Path(frame.filename).is_relative_to(ACCEPTANCE):
                self.lines.append([str(Path(frame.filename).relative_to(ACCEPTANCE)), frame.lineno])


def pytest_addoption(parser):
    parser.addoption("--control-log", type=lambda path: Path(path).absolute())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    seen, main, started = RaisingLines(), pytest.main, time.monotonic()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pytest, "main", lambda args, plugins=(): main(args, [*plugins, seen]))
        result = yield  # This raises if the test fails, so only passing tests are logged.
    with item.config.getoption("control_log").open("a", encoding="utf-8") as log:
        for file, line in seen.lines:
            print(json.dumps([time.monotonic() - started, item.nodeid, file, line]), file=log)
    return result
