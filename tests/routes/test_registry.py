"""Backends and tasks from other packages. integration/ installs and runs a real one."""

from pathlib import Path

import pytest

from ..support.commands import harness_process

PACKAGE = """
from edge_harness.backends import Route, WorkerBackend
from edge_harness.tasks.task import Case, Task

class Own(WorkerBackend):
    routes = Route("own-cpu", {"cpu": None}), Route("ort-cpu", {"npu": None})

class Table(Task):
    name, criteria, benchmarks = "table", {"startup": None}, ()

    def recognises(self, route):
        return route.settings.model.endswith(".csv")

    def case(self, route):
        return TableCase(self, route)

class TableCase(Case):
    check_parity = check_placement = None

    def check_settings(self):
        pass

    async def load(self):
        assert open(self.route.settings.model).read(), "The table is empty."
"""
ENTRY_POINTS = """
[edge_harness.backends]
own = own:Own
broken = absent:Backend
[edge_harness.tasks]
table = own:Table
"""


@pytest.fixture(autouse=True)
def installed():
    """`python -m` puts the working directory on the path, so this package counts as installed."""
    Path("own.py").write_text(PACKAGE)
    Path("own-1.dist-info").mkdir()
    Path("own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1\n")
    Path("own-1.dist-info/entry_points.txt").write_text(ENTRY_POINTS)


def test_a_package_adds_routes_but_cannot_replace_one_or_break_the_others():
    ran = harness_process("routes", "--route", "own-cpu,ort-cpu")

    found = [(route["name"], route["device"], route["available"]) for route in ran.json["routes"]]
    assert found == [("own-cpu", "cpu", True), ("ort-cpu", "cpu", True)]
    assert "absent:Backend" in ran.stderr
    assert "Traceback" not in ran.stderr


def test_a_package_adds_a_task():
    Path("full.csv").write_text("a")
    Path("empty.csv").touch()
    ran = harness_process("accept", "--model", "full.csv", "--model", "empty.csv")

    verdicts = [(case["task"], case["verdict"]) for case in ran.json["cases"]]
    assert verdicts == [("table", "PASS"), ("table", "FAIL")]
