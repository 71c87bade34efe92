"""A wrong clock must not hide a failure."""

import pytest

from ..support.commands import harness
from ..support.histories import acceptance, sweep
from .test_cases import FAILED
from .test_report import matrix, report

IMPOSSIBLE = ["1970-01-01T00:00:09Z", "2099-01-01T00:00:00Z", "0001-01-01T00:00:00+01:00"]


@pytest.mark.parametrize("date", [*IMPOSSIBLE, "9999-12-31T23:59:59-01:00"])
@pytest.mark.parametrize("wrong", ["the pass", "the failure", "both"])
def test_a_later_failure_shows_with_a_warning(date, wrong):
    passed = acceptance(0, **({} if wrong == "the failure" else {"ts": date}))
    failed = acceptance(1, "FAIL", FAILED, **({} if wrong == "the pass" else {"ts": date}))
    pages = report([*passed, *failed])

    assert "**FAIL**" in pages[0]
    assert all("The clock of lab-01 was wrong" in it and "it differs" in it for it in pages)
    for operands in ((), ("run-0", "run-1")):
        ran = harness("compare", *operands)
        assert (ran.status, "clock" in ran.stderr, "improved" in ran.stderr) == (3, True, False)


def test_a_fix_clears_a_failure_with_an_impossible_date():
    [row] = matrix([*acceptance(0, "FAIL", FAILED, ts=IMPOSSIBLE[1]), *acceptance(1)])
    assert row[3] == "PASS"


def test_a_failure_of_unknown_age_is_not_replaced_by_another_models_pass():
    rows = matrix([*acceptance(0, "FAIL", ts=IMPOSSIBLE[0], model="a"), *acceptance(1, model="b")])
    assert [row[3] for row in rows] == ["FAIL", "PASS"]


def test_a_slowdown_in_1970_is_a_regression():
    assert "1 regression" in report([sweep(0, 100), sweep(1, 10, ts=IMPOSSIBLE[0])])[0]


def test_a_failure_added_last_with_an_earlier_date_is_named():
    assert "may be wrong: run run-0" in report([*acceptance(1), *acceptance(0, "FAIL")])[0]


def test_an_old_history_that_was_merged_late_gives_no_warning():
    assert "clock" not in report([*acceptance(2), *acceptance(0, "FAIL"), *acceptance(1)])[0]
