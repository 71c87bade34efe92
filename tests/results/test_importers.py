import json
from pathlib import Path

import jsonschema
import pytest

from ..support.commands import ROOT, harness, read_history
from ..support.histories import sweep, write

BENCHY = Path(__file__).with_name("llama-benchy.json")


def mjolnir_run(hour, backend="FlashInfer", level=20.0, **changes):
    figure = {"mean": level, "std": 0.1, "values": [level + step / 10 for step in range(6)]}
    cell = {"concurrency": 2, "context": 4096, "prompt": 512, "gen": 64, "prefill_phase": False}
    return {
        "ts": f"2026-03-01T{hour:02}:00:00+00:00",
        "host": "orin-2",
        "image": "example/vllm:7",
        "model": "example/model",
        "config": "FP8",
        "backend": backend,
        "gate": {"clean": True, "confirm": 3},
        "cells": [{**cell, "tg_tps": figure, "ttfr_ms": {"mean": 250.0}, "pp_tps": None}],
        **changes,
    }


def verdicts(*arguments):
    comparisons = harness("compare", *arguments).json["comparisons"]
    return {each["metric"]: each["verdict"] for each in comparisons}


def test_llama_benchy_keeps_its_samples_version_and_definitions():
    source = json.loads(BENCHY.read_text())
    ran = harness("history", "import", BENCHY, "--host", "lab-02", "--label", "image=v3")

    *cells, end = read_history()
    assert ran.json["records"] == [*cells, end]
    for cell, theirs in zip(cells, source["benchmarks"], strict=True):
        values = {name: metric["values"] for name, metric in cell["metrics"].items()}
        assert len(values) == 9
        assert values["decode_tok_s"] == theirs["tg_req_throughput"]["values"]
        assert values["total_decode_tok_s"] == theirs["tg_throughput"]["values"]
        assert values["ttft_s"] == [ms / 1000 for ms in theirs["e2e_ttft"]["values"]]
        assert cell["evidence"]["source"] == theirs
        assert cell["params"]["concurrency"] == theirs["concurrency"]
    assert (cell["host"], cell["route"], cell["window"]) == ("lab-02", "server", None)
    assert cell["ts"] == "2026-12-25T09:01:34+00:00"
    assert cell["environment"] == {"versions": {"llama-benchy": "0.4.0"}, "labels": {"image": "v3"}}
    assert cell["metrics"]["ttfr_s"]["definition"].startswith("llama-benchy 0.4 ttfr")
    assert (end["kind"], end["evidence"]["verdict"]) == ("run", None)
    jsonschema.validate(cell, json.loads((ROOT / "docs/history.schema.json").read_text()))


def test_the_same_run_saved_another_way_is_imported_once():
    Path("again.json").write_text(json.dumps(json.loads(BENCHY.read_text())), "utf-16")
    assert harness("history", "import", BENCHY).json["added"] == 3
    assert harness("history", "import", "again.json").json["added"] == 0


def test_the_phases_of_a_cached_context_are_kept_apart():
    source = json.loads(BENCHY.read_text()) | {"prefix_caching_enabled": True}
    cell = source["benchmarks"][0] | {"context_size": 4096}
    source["benchmarks"] = [cell | {"is_context_prefill_phase": True}, cell]
    records = harness("history", "import", write([source], "cached.json")).json["records"]
    assert [each["params"].get("phase") for each in records] == ["context", "cached", None]


def test_mjolnir_keeps_a_dirty_gate():
    gate = {"clean": False, "note": "a client was connected"}
    write([mjolnir_run(1), mjolnir_run(2, level=10, gate=gate)], "theirs.jsonl")
    first, _, second, _ = harness("history", "import", "theirs.jsonl").json["records"]

    assert first["host"] == "orin-2"
    assert first["metrics"]["ttfr_s"]["values"] == [0.25]
    assert second["window"] == {**gate, "reasons": ["a client was connected"]}
    assert set(verdicts().values()) == {"incomparable"}


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [({}, "regressed"), *(({key: "x"}, "inconclusive") for key in ("image", "config", "backend"))],
)
def test_what_mjolnir_kept_apart_is_compared_only_when_asked(changes, verdict):
    write([mjolnir_run(1), mjolnir_run(2, level=1, **changes)], "theirs.jsonl")
    first, _, second, _ = harness("history", "import", "theirs.jsonl").json["records"]

    assert verdicts()["total_decode_tok_s"] == verdict
    assert verdicts(first["run_id"], second["run_id"])["total_decode_tok_s"] == "regressed"


def test_an_imported_metric_is_not_compared_with_a_native_metric():
    shape = {"prompt_tokens": 64, "gen_tokens": 16, "context_tokens": 0, "concurrency": 1}
    write([sweep(0, 5, params=shape, window=None)])
    assert verdicts(BENCHY, "run-0") == {"decode_tok_s": "incomparable"}


@pytest.mark.parametrize(
    ("documents", "said"),
    [
        ([sweep(0, 50)], "history merge"),
        ([mjolnir_run(1), mjolnir_run(2, cells=[{"prompt": 1}])], "line 2: cannot import"),
        ([mjolnir_run(1, ts="noon")], "noon"),
    ],
)
def test_a_bad_file_imports_nothing(documents, said):
    ran = harness("history", "import", BENCHY, write(documents, "bad.jsonl"))

    assert ran.status == 2
    assert said in ran.json["error"]["message"]
    assert not Path("edge-history.jsonl").exists()
