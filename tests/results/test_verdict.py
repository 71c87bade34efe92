import pytest

from edge_harness.config.settings import CRITERIA
from edge_harness.errors import ExitStatus
from edge_harness.results.record import Record
from edge_harness.results.verdict import CaseResults, worst

ALL_PASSED = dict.fromkeys(CRITERIA, "passed")


def tally(outcomes, **fields):
    names = {"kind": "criterion", "run_id": "1", "host": "h", "route": "r", "model": "m"}
    evidence = {"error": {"exit_status": 3}}
    records = [
        Record(
            name=name, markers=[name.split(".")[-1]], outcome=outcome, evidence=evidence, **names
        )
        for name, outcome in outcomes.items()
    ]
    return CaseResults("r", "criterion", records=records, **fields)


@pytest.mark.parametrize(
    ("seen", "verdict", "status"),
    [
        (tally(ALL_PASSED), "PASS", 0),
        (tally(ALL_PASSED | {"parity": "skipped"}), "INCOMPLETE", 3),
        (tally(ALL_PASSED | {"parity": "skipped", "memory": "failed"}), "FAIL", 3),
        (tally(ALL_PASSED | {"mine.extra": "error"}), "FAIL", 3),
        (tally(ALL_PASSED, pending=["mine.extra"]), "INCOMPLETE", 3),
        (tally({}), "INCOMPLETE", 3),
        (tally(dict.fromkeys(CRITERIA, "skipped"), route_is_missing=True), "NOT RUN", 2),
        (tally({"parity": "passed"}, scope=("parity",)), "INCOMPLETE", 0),
        (tally({"parity": "passed"}, scope=("parity", "memory")), "INCOMPLETE", 3),
        (tally({"mine.parity": "passed"}, scope=("parity",)), "INCOMPLETE", 3),
    ],
)
def test_verdict_and_exit_status(seen, verdict, status):
    assert (seen.verdict, seen.exit_status) == (verdict, status)


@pytest.mark.parametrize(("statuses", "expected"), [([0, 2], 2), ([2, 3], 3), ([3, 1, 2], 1)])
def test_across_routes_the_worst_status_stands(statuses, expected):
    assert worst(map(ExitStatus, statuses)) == expected
