"""Runs with several models, as `compare` and `report` read them."""

from pathlib import Path

import pytest

from ..support.commands import harness
from ..support.histories import acceptance, record, sweep, write
from .test_report import SKIPPED, matrix, report

FAILED = {"parity": {"outcome": "failed", "reason": "it differs"}}


def compared(records, *operands):
    write(records)
    comparisons = harness("compare", *operands).json["comparisons"]
    return [(each["model"], each["verdict"], each["base_runs"]) for each in comparisons]


def test_a_later_models_pass_does_not_hide_a_failure_in_the_same_run():
    records = acceptance(0, "FAIL", FAILED, model="a") + acceptance(0, model="b")

    assert [row[2][0] + " " + row[3] for row in matrix(records)] == ["a FAIL", "b PASS"]
    assert "a float32 on lab-01, ort-cpu: parity failed" in report(records)[0]


def test_a_missing_route_has_a_row_for_each_model_of_its_last_run():
    missing = [each for name in "ab" for each in acceptance(1, "NOT RUN", model=name, **SKIPPED)]
    assert [row[3] for row in matrix(acceptance(0, model="c") + missing)] == ["NOT RUN"] * 2


def test_only_the_model_that_broke_is_marked_as_regressed():
    before = acceptance(0, model="a") + acceptance(0, "FAIL", FAILED, model="b")
    after = [each for name in "ab" for each in acceptance(1, "FAIL", FAILED, model=name)]
    assert report(before + after)[1].count("passed before") == 1


def test_each_model_of_the_last_run_is_compared_with_its_own_past():
    levels = {"a": (100,) * 6 + (50,), "b": (10,) * 7}
    records = [sweep(day, levels[name][day], model=name) for day in range(7) for name in levels]

    assert compared(records) == [("a", "regressed", 6), ("b", "unchanged", 6)]
    assert "lab-01, ort-cpu, a float32\n  regressed" in harness("compare").stderr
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


def of_graph(case_model):
    return {"model": "net.onnx", "name": "graph_latency", "evidence": {"case_model": case_model}}


@pytest.mark.parametrize("path", ["/graphs/net.onnx", r"C:\graphs\net.onnx"])
def test_a_released_graph_record_continues_under_the_graphs_name(path):
    released = sweep(0, 100, name="graph_latency", evidence={"graphs": [{"graph": {"path": path}}]})
    records = [released, sweep(1, 10, **of_graph("other"))]
    written = Path(write(records)).read_bytes()

    assert compared(records) == [("net.onnx", "regressed", 1)]
    assert Path("edge-history.jsonl").read_bytes() == written


def test_a_graph_that_two_cases_time_counts_once_in_each_run():
    records = [sweep(day, 100, **of_graph(name)) for day in range(6) for name in "ab"]
    assert compared(records) == [("net.onnx", "unchanged", 5)]


@pytest.mark.parametrize("failing", "ab")
def test_a_graphs_failure_shows_in_its_own_case_and_in_compare(failing):
    def run(day, name):
        fails = (day, name) == (1, failing)
        own = {**of_graph(name), "name": "mine.net", "outcome": "failed" if fails else "passed"}
        return acceptance(day, "FAIL" if fails else "PASS", {"mine.net": own}, model=name)

    records = [each for day in (0, 1) for name in "ab" for each in run(day, name)]

    shown = {row[2][0]: row[-1] for row in matrix(records)}
    assert shown == {"a": "✅", "b": "✅", failing: "❌"}
    assert [it for it in compared(records) if it[0] == "net.onnx"] == [("net.onnx", "regressed", 1)]


def test_a_graphs_test_that_stops_before_it_loads_the_graph_stays_in_its_series():
    stopped = record(1, name="graph_latency", model="a", outcome="failed")
    assert compared([sweep(0, 100, **of_graph("a")), stopped]) == [("net.onnx", "regressed", 1)]


def test_two_models_that_share_a_graph_are_still_compared_with_each_other():
    records = [sweep(0, 100, model="a"), sweep(0, 9, **of_graph("a"))]
    records += [sweep(1, 10, model="b"), sweep(1, 9, **of_graph("b"))]
    assert ("b", "regressed", 1) in compared(records, "model:a", "model:b")
