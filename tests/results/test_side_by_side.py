"""The report's comparison of models, and its limits, soaks, changed samples and A/B tests."""

import pytest

from ..support.histories import DIRTY, SETUP, acceptance, record, sweeps
from ..support.model_histories import (
    LOAD,
    ab_test,
    accepted,
    four_cases,
    metric,
    recogniser,
    soak,
    timed,
)
from .test_report import report


def section(records, title):
    return report(records)[0].partition(f"### {title}")[2].partition("###")[0]


def table(records, title="Side by side"):
    """Return each row's cells, without the host and route, and without the model's settings."""
    lines = [line for line in section(records, title).splitlines() if line.startswith("| ")][2:]
    rows = [line[2:-2].split(" | ")[2:] for line in lines]
    return [[row[0].partition(" (")[0], *row[1:]] for row in rows]


def best(records, column):
    return [row[0] for row in table(records) if row[column].startswith("**")]


def test_two_models_in_two_precisions_are_ranked():
    assert table(four_cases()) == [
        ["small int4", "PASS", "**90.0 tok/s**", "**44.4 ms**", "400 MiB", "0.300"],
        ["large int4", "PASS", "50.0 tok/s", "80.0 ms", "**300 MiB**", "0.200"],
        ["small float32", "PASS", "40.0 tok/s", "100 ms", "700 MiB", "0.00200"],
        ["large float32", "PASS", "15.0 tok/s", "267 ms", "1.76 GiB", "**0.00100**"],
    ]
    markdown, _ = report(four_cases())
    assert "4 of 4 cases pass" in markdown
    assert "### Changes" not in markdown  # A first run has nothing to be compared with.
    assert "does not show which source model is better" in markdown


@pytest.mark.parametrize(
    "rival",
    [
        timed("rival", "int4", 500, window=DIRTY),
        timed("rival", "int4", 500, outcome="failed"),
        timed("rival", "int4", 500, setup={"emulated": True}),
        timed("rival", "int4", 500, load=LOAD | {"concurrency": 4}),
        timed("rival", "int4", 500, evidence={"imported_from": "llama-benchy"}),
        timed("rival", "int4", 500) + accepted("rival", "int4", 0.1, 999, "FAIL"),
        timed("org/small", "int4", 500, day=-1),
    ],
    ids=["dirty", "failed", "emulated", "another load", "imported", "not accepted", "an older run"],
)
def test_a_speed_that_does_not_count_is_not_the_best(rival):
    assert best(four_cases() + rival, 2) == ["small int4"]


def test_a_speed_that_counts_is_the_best_across_routes_and_hosts():
    rival = timed("rival", "int4", 500, host="lab-02", route="ort-cuda")
    assert table(four_cases() + rival)[0][:3] == ["rival int4", "no verdict", "**500 tok/s**"]


def test_a_later_run_of_other_tests_keeps_the_values_but_a_failure_does_not():
    assert table(four_cases() + soak())[0][2] == "**90.0 tok/s**"
    crashed = timed("org/small", "int4", 1, day=1, outcome="failed", metrics={})
    assert table(four_cases() + crashed)[-1][:3] == ["small int4", "PASS", "not measured"]


def test_one_acceptance_serves_the_benchmarks_of_each_thread_count():
    rows = table(four_cases() + timed("org/small", "int4", 60, setup={"threads": 1}))
    assert [row[4:] for row in rows[:2]] == [["400 MiB", "0.300"]] * 2


def test_rounding_noise_is_a_tie_and_another_method_is_named():
    records = accepted("a", "float32", 1e-7, 1) + accepted("b", "float32", 3e-6, 1)
    assert best(records, 3) == ["a float32", "b float32"]
    assert "same way" not in report(records)[0]
    records += accepted("c", "q8_0", 0.01, 1, definition="top 64")
    assert "Not measured in the same way for all cases: KL from source" in report(records)[0]


def test_models_with_the_same_file_name_get_distinct_names():
    records = timed("x/a/model.gguf", "q4_0", 2) + timed("x/b/model.gguf", "q4_0", 1)
    assert [row[0] for row in table(records)] == ["a/model.gguf q4_0", "b/model.gguf q4_0"]


def test_graphs_are_compared_by_their_latency():
    def graph(name, seconds, case_model):
        fields = {"metrics": {"time_s": metric(seconds, "s")}, "name": "graph_latency"}
        load, evidence = {"graph": name, "digest": name}, {"case_model": case_model}
        test, end = timed(case_model, None, 1, load=load, evidence=evidence, **fields)
        return [test | {"model": name}, end]

    records = graph("a.onnx", 0.004, "in/a.onnx") + graph("b.onnx", 0.002, "in/b.onnx")
    rows = table(records + graph("other.onnx", 0.001, "in/a.onnx"), "Side by side: graph")
    assert [(row[0], row[2]) for row in rows] == [("b.onnx", "**2.00 ms**"), ("a.onnx", "4.00 ms")]


def test_each_task_has_its_own_table_and_its_worst_samples():
    changed = {"name": "a.wav", "label": None, "answer": "to|o", "reference": "two"}
    changed |= {"score": 0.5, "reference_score": 1.0, "weight": 2}
    records = four_cases() + recogniser("float32", 0.05, 0.4)
    records += recogniser("a8w8", 0.08, 0.2, [changed])

    assert len(table(records, "Side by side: text")) == 4
    assert report(records)[0].count("✅ | n/a |\n") == 4  # Text models have no accuracy.
    assert table(records, "Side by side: automatic") == [
        ["whisper a8w8", "PASS", "**0.200**", "**1.00 s**", "8.0%"],
        ["whisper float32", "PASS", "0.400", "2.00 s", "**5.0%**"],
    ]
    assert "| a.wav | two | to\\|o | 1 → 0.5 |" in section(
        records, "Samples that changed: whisper a8w8"
    )


def test_one_case_is_not_compared_with_itself():
    assert not section(accepted("a", "int4", 1, 1) + timed("a", "int4", 1), "Side by side")


def test_the_limits_of_the_latest_run_are_listed_with_the_broken_ones_first():
    def limited(day, load, *limits):
        checks = [dict(zip(("limit", "value", "ok"), each, strict=True)) for each in limits]
        return timed("a", "int4", 1, day, load, evidence={"limits": checks})

    records = limited(0, {}, ("old<1", 2, False))
    records += limited(1, LOAD, ("peak_bytes<2GiB", 1 << 30, True), ("ttft_s<0.5", 0.75, False))
    records[-1]["evidence"] = {"limits": [{"limit": "rtf<1", "value": None, "ok": None}]}

    assert [row[:4] for row in table(records, "Limits")] == [
        ["a int4", "❌", "ttft_s&lt;0.5", "0.75"],
        ["a int4", "⚠️ unverified", "rtf&lt;1", "not measured"],
        ["a int4", "✅", "peak_bytes&lt;2GiB", "1.00 GiB"],
    ]


def test_a_soak_that_slowed_down_is_in_the_headline():
    assert report(soak())[0].startswith("## ⚠️ 1 soak slowed down")
    assert "Could not be read: clock, power" in section(soak(), "Under sustained load")
    assert "slowed" not in report(soak(warning=None))[0]


def test_ab_tests_are_shown_even_with_no_run_and_do_not_fail_the_fleet():
    text = section([ab_test(0, "older"), ab_test(1, "newer")], "A/B tests")

    assert text.index("B: newer (small int4, ort-cpu)") < text.index("B: older")
    assert "| 100 → 80.0 tok/s | -20.0% (-22.0% to -18.0%) |" in text
    assert "outputs differ" in text
    assert report([*acceptance(0), ab_test(1)])[0].startswith("## ✅")


def test_every_message_names_the_model_and_its_precision():
    int4 = {"params": SETUP | {"dtype": "int4"}}
    failed = {"parity": {"outcome": "failed", "reason": "wrong"}}
    records = [*acceptance(0, "FAIL", failed, **int4), *sweeps(100, 100, 100, 100, 50, **int4)]
    markdown, _ = report(records)

    assert "For tiny int4 on lab-01, ort-cpu: parity failed. wrong" in markdown
    assert "For tiny int4 on lab-01, ort-cpu: **INTERRUPTED**" in markdown
    assert "**tiny int4 (cpu, threads 2) on lab-01, ort-cpu:**" in markdown


@pytest.mark.parametrize("value", [None, "text", [1], [{}], {"a": 1}, -1, 0, 1e308])
def test_evidence_and_values_of_any_shape_are_tolerated(value):
    keys = ("limits", "timeline", "changed", "samples", "peak_bytes", "context_tokens", "summary")
    number = value if isinstance(value, int | float) else 1
    odd = {
        "evidence": dict.fromkeys((*keys, "sustained_ratio", "changed_count"), value),
        "metrics": {name: metric(number) for name in ("decode_tok_s", "kl_source", "wer")},
        "params": {"dtype": value, "task": value},
    }
    records = [
        record(kind=kind, name=name, model=model, **odd)
        for model in ("a", None)
        for kind, names in (("criterion", "accuracy memory"), ("benchmark", "sweep soak ab"))
        for name in names.split()
    ]
    assert "0 of 2 cases pass" in report(records)[0]
