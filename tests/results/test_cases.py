"""Runs with several models, as `compare` and `report` read them."""

from ..support.commands import harness
from ..support.histories import acceptance, sweep, write
from .test_report import SKIPPED, matrix, report

FAILED = {"parity": {"outcome": "failed", "reason": "it differs"}}


def compared(records, *operands):
    write(records)
    comparisons = harness("compare", *operands).json["comparisons"]
    return [(each["model"], each["verdict"], each["base_runs"]) for each in comparisons]


def test_a_later_models_pass_does_not_hide_a_failure_in_the_same_run():
    records = acceptance(0, "FAIL", FAILED, model="a") + acceptance(0, model="b")

    assert [row[2][0] + " " + row[3] for row in matrix(records)] == ["a FAIL", "b PASS"]
    assert "ort-cpu, a: parity failed" in report(records)[0]


def test_a_missing_route_has_a_row_for_each_model_of_its_last_run():
    missing = [each for name in "ab" for each in acceptance(1, "NOT RUN", model=name, **SKIPPED)]
    assert [row[3] for row in matrix(acceptance(0, model="c") + missing)] == ["NOT RUN"] * 2


def test_only_the_model_that_broke_is_marked_as_regressed():
    before = acceptance(0, model="a") + acceptance(0, "FAIL", FAILED, model="b")
    after = [each for name in "ab" for each in acceptance(1, "FAIL", FAILED, model=name)]
    assert report(before + after)[1].count("passed before") == 1


def test_each_model_of_the_last_run_is_compared_with_its_own_past():
    levels = {"a": (100, 50), "b": (10, 10)}
    records = [sweep(day, levels[name][day], model=name) for day in (0, 1) for name in levels]

    assert compared(records) == [("a", "regressed", 1), ("b", "unchanged", 1)]
    assert "lab-01, ort-cpu, a\n  regressed" in harness("compare").stderr
    assert compared(records[:2], "model:a", "model:b") == [("b", "regressed", 1)]


def test_a_first_run_has_a_code_for_its_reason():
    write([sweep(0, 100)])
    ran = harness("compare")

    assert ran.json["comparisons"][0]["reason_code"] == "no_earlier_run"
    assert "no earlier run has 1 metric" in ran.stderr


def test_not_applicable_is_read_from_its_code_or_from_the_released_reason():
    criteria = {
        "startup": {**SKIPPED, "evidence": {"skip_code": "not_applicable"}},
        "prompts": {**SKIPPED, "reason": "not applicable"},
        "cancellation": {**SKIPPED, "reason": "not applicable until the driver is fixed"},
    }
    (row,) = matrix(acceptance(0, "INCOMPLETE", criteria))
    assert row[4:7] == ["n/a", "n/a", "⚠️ skipped"]
