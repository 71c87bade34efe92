import csv
import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from ..support.commands import ROOT, harness, read_history
from ..support.histories import DIRTY, SETUP, acceptance, rate, record, sweep, write
from ..support.model_histories import ab_test

FIRST = [*acceptance(0, host="a"), sweep(1, 50.0, host="a", note="an unknown key")]
SECOND = [sweep(2, 50.0, host="b", route="own-route"), sweep(3, 50.0, host="b", outcome="failed")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", FIRST + SECOND),
        ("--host b", SECOND),
        ("--route own-route,none", SECOND[:1]),
        ("--kind benchmark --host a", FIRST[-1:]),
        ("--outcome failed", SECOND[1:]),
        ("--name parity --run run-0", FIRST[3:4]),
        ("--since 2026-11-03", SECOND),
        ("--last 1", SECOND[1:]),
        ("--model other", []),
    ],
)
def test_list_filters(options, expected):
    write(FIRST + SECOND)
    Path("edge-harness.toml").write_text('host = "elsewhere"')
    assert harness("history", "list", *options.split()).json["records"] == expected


def test_a_listing_shows_names_as_one_line_of_text_and_names_skipped_lines():
    Path(write([sweep(0, 50, noise=0, host="a\x1b[2J\nb"), {}])).touch()
    ran = harness("history", "list")

    assert "run-0  a [2J b  ort-cpu  tiny float32  sweep  passed  decode_tok_s 50.0" in ran.stderr
    assert "line 2: skipped" in ran.stderr


def exported(*options):
    ran = harness("history", "export", "out.csv", *options)
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (ran.status, ran.json["rows"]) == (0, len(rows))
    return rows


def test_export_has_a_row_for_each_metric_of_the_chosen_records():
    values = [-3.0, 1.0, 2.0, 10.0]
    metrics = {"a": rate([*values, None]), "b": rate([]), "c": None, "d": rate([7])}
    params = {**SETUP, "concurrency": 4, "batch": 8}
    write([*FIRST, *SECOND, record(4, model="模型", params=params, metrics=metrics, window=DIRTY)])
    full, empty, single = exported("--last", "1")

    names = ("median", "mean", "stdev", "min", "p95", "max")
    expected = [1.5, 2.5, np.std(values, ddof=1), -3, np.percentile(values, 95), 10]
    assert [float(full[name]) for name in names] == pytest.approx(expected)
    assert [empty[name] for name in ("count", *names)] == ["0", *[""] * 6]
    assert (single["p95"], single["stdev"]) == ("7.0", "")
    names = ("model", "dtype", "concurrency", "other_params", "window")
    assert [full[name] for name in names] == ["模型", "float32", "4", '{"batch":8}', "dirty"]
    assert [row["run_id"] for row in exported("--host", "b")] == ["run-2", "run-3"]


def test_export_names_each_side_of_an_ab_test():
    a = {"label": "", "route": "torch-cpu", "model": "org/other", "dtype": "int8", "versions": {}}
    b = {"route": "ort-cpu", "model": "org/small", "params": {"dtype": "int4", "threads": 1}}
    write([{**ab_test(a=a), **b, "metrics": {"a.speed": rate([2]), "b.speed": rate([1])}}])

    names = ("metric", "route", "model", "dtype", "threads")
    assert [[row[name] for name in names] for row in exported()] == [
        ["a.speed", "torch-cpu", "org/other", "int8", ""],
        ["b.speed", "ort-cpu", "org/small", "int4", "1"],
    ]


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((f"{sign}1+1", f"'{sign}1+1") for sign in "=+-@"),
        ("\t\r=1+1", "'=1+1"),
        ('a;"=1+1', "a;'\"=1+1"),
        ('a-b, "c"\n=d', 'a-b, "c" =d'),
    ],
)
def test_exported_text_is_not_a_formula(text, cell):
    write([record(host=text, params={"variant": text}, metrics={text: rate([1], unit=text)})])
    (row,) = exported()
    assert {row[name] for name in ("host", "variant", "metric", "unit")} == {cell}


@pytest.mark.parametrize("name", ["kept.csv", "other.jsonl"])
def test_export_does_not_overwrite_a_history(name):
    write(FIRST, "kept.csv")
    write(FIRST, "other.jsonl")
    assert harness("history", "export", name, "--history", "kept.csv").status == 2
    assert read_history(Path(name)) == FIRST


def test_merge_keeps_every_key_and_can_be_repeated():
    Path("hosts/b").mkdir(parents=True)
    write(FIRST, "hosts/a.jsonl")
    write(FIRST[:2] + SECOND, "hosts/b/history.jsonl")
    reordered = (json.dumps(each, sort_keys=True, indent=1) for each in SECOND)
    Path("resaved.jsonl").write_text("\n".join(reordered), "utf-16")

    assert harness("history", "merge", "hosts").json["duplicates"] == 2
    assert harness("history", "merge", ".", "resaved.jsonl").json["records"] == []
    assert read_history() == FIRST + SECOND


def test_merge_takes_only_the_chosen_host():
    harness("history", "merge", write(FIRST + SECOND, "all.jsonl"), "--host", "b")
    assert read_history() == SECOND


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("history", "COMMAND"),
        ("history list", "There is no history at"),
        ("history list --since yesterday", "--since: must be a date"),
        ("history merge absent.jsonl", "There is no file"),
        ("history import absent.json", "Cannot read"),
        ("history export out.csv", "There is no history at"),
        ("compare --threshold 0", "as in 5% or 0.05"),
        ("compare --sent x", "--sent needs --matrix"),
        ("report --output x.pdf", ".html or .md"),
    ],
)
def test_bad_input_is_explained(command, said):
    ran = harness(*command.split())
    assert ran.status == 2
    assert said in ran.json["error"]["message"]


def test_the_published_schema_is_the_codes_and_holds_real_records():
    schema = harness("history", "schema").json
    records = harness("accept", "--route", "ort-vitisai").json["records"]

    assert schema == json.loads((ROOT / "docs/history.schema.json").read_text())
    assert len(records) == 7
    validator = jsonschema.Draft202012Validator(schema)
    assert all(map(validator.is_valid, records + FIRST))
    assert not validator.is_valid({**FIRST[0], "outcome": "fine"})
    assert not validator.is_valid({key: it for key, it in FIRST[0].items() if key != "ts"})
