"""A history that the release wrote opens whole, and its series go on."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from ..support.commands import harness, read_history
from .runs import CRITERIA, DATA, HISTORY

OLD = read_history(HISTORY)
WRITERS = ["accept_missing", "accept", "accept_server", "bench", "bench_server"]
OLD_RUNS = dict(zip(WRITERS, dict.fromkeys(each["run_id"] for each in OLD), strict=True))


def series(record):
    """A graph's series goes by the graph's name, though the release wrote the text model's."""
    model = record["params"].get("graph", record["model"])
    parts = [model, *(record[key] for key in ("host", "route", "name", "params"))]
    return json.dumps(parts, sort_keys=True)


def metrics(records):
    """Energy is left out, since only some hosts have a meter."""
    return {
        (series(record), name, metric["unit"], metric["better"], metric.get("definition"))
        for record in records
        for name, metric in record["metrics"].items()
        if not name.startswith("energy")
    }


def test_list_and_merge_keep_every_record_whole(runs):
    def in_order(records):
        return sorted(records, key=lambda each: (each["run_id"], series(each)))

    assert runs.history_merge.json["added"] == len(OLD)
    for records in (runs.history_list.json["records"], read_history(runs.folder / "merged.jsonl")):
        for old, new in zip(in_order(OLD), in_order(records), strict=True):
            assert {key: new[key] for key in old} == old


def test_list_filters():
    shutil.copy(HISTORY, "edge-history.jsonl")
    ran = harness("history", "list", "--host", "lab-01", "--kind=criterion", "--outcome=failed")
    assert [(each["route"], each["name"]) for each in ran.json["records"]] == [("server", "parity")]


def test_compare_reads_every_metric(runs):
    comparisons = runs.compare.json["comparisons"]

    assert {(series(each), each["metric"]) for each in comparisons} >= {
        each[:2] for each in metrics(OLD)
    }
    assert {each["verdict"] for each in comparisons} <= {"regressed", "inconclusive", "unchanged"}
    assert "regressed" in {each["verdict"] for each in comparisons}


def test_the_report_shows_it(runs):
    html, markdown = (Path(each).read_text("utf-8") for each in runs.report.json["outputs"])

    for word in ("lab-01", "ort-cpu", "server", "PASS", "FAIL", *CRITERIA):
        assert word in html
        assert word in markdown
    for name in ("sweep", "soak", "graph_latency", "graph_transport", "graph_load"):
        assert name in html


@pytest.mark.parametrize("run", WRITERS)
def test_the_same_command_continues_the_same_series(runs, run):
    def facts(records):
        return {(series(each), each["kind"], each["outcome"]) for each in records}

    run_id = getattr(runs, run).json["run_id"]
    new = [each for each in read_history(runs.history) if each["run_id"] == run_id]
    old = [each for each in OLD if each["run_id"] == OLD_RUNS[run]]

    assert facts(old) - facts(new) == set()
    assert metrics(old) - metrics(new) == set()
    assert runs.history.read_bytes().startswith(HISTORY.read_bytes())


@pytest.mark.parametrize("run", ["bench", "bench_server"])
def test_a_new_run_is_compared_with_the_releases(runs, run):
    run_id = getattr(runs, run).json["run_id"]
    ran = harness("compare", OLD_RUNS[run], run_id, "--history", runs.history)
    compared = {(series(each), each["metric"]) for each in ran.json["comparisons"] if each["ratio"]}

    old = [each for each in OLD if each["run_id"] == OLD_RUNS[run]]
    assert {each[:2] for each in metrics(old)} - compared == set()


@pytest.mark.parametrize("run", WRITERS)
def test_new_records_fit_the_releases_schema(runs, run):
    schema = jsonschema.Draft202012Validator(json.loads((DATA / "history.schema.json").read_text()))
    for record in getattr(runs, run).json["records"]:
        schema.validate(record)


def test_the_releases_records_fit_the_current_schema(runs):
    schema = jsonschema.Draft202012Validator(runs.history_schema.json)
    for record in OLD:
        schema.validate(record)
    assert not schema.is_valid(OLD[0] | {"outcome": "unheard of"})
