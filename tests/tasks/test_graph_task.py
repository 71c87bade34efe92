"""A graph file as --model: the same criteria and benchmarks, on another kind of model."""

import pytest

from ..support import graphs
from ..support.commands import harness


def outcomes(ran):
    return {name: record["outcome"] for name, record in ran.records.items()}


def test_a_graph_passes_the_criteria_that_apply_to_it():
    graph = graphs.dense(batch="batch")
    ran = harness("accept", "--model", graph, "--dim", "batch=2")

    (case,) = ran.json["cases"]
    assert (case["task"], case["dtype"], case["verdict"], ran.status) == (
        "graph",
        "fp32",
        "PASS",
        0,
    )
    passed = {name for name, outcome in outcomes(ran).items() if outcome == "passed"}
    assert passed == {"startup", "parity", "placement", "acceptance"}
    assert {record["model"] for record in ran.json["records"]} == {str(graph)}
    assert ran.records["placement"]["evidence"]["fraction"] == 1


def test_a_graph_that_differs_from_its_reference_fails_parity():
    wrong, reference = graphs.two_outputs("wrong.onnx", small=2e-4), graphs.two_outputs()
    ran = harness("accept", "--model", wrong, "--reference", reference)

    assert (outcomes(ran)["parity"], outcomes(ran)["placement"]) == ("failed", "passed")
    assert "scores" in ran.records["parity"]["reason"]
    assert (ran.json["verdicts"], ran.status) == ({"ort-cpu": "FAIL"}, 3)


def test_a_graph_that_does_not_load_fails_startup_and_passes_nothing():
    ran = harness("accept", "--model", graphs.dense(), "--memory-limit", "1MiB")

    assert ran.records["startup"]["evidence"]["error"]["code"] == "budget_exceeds_device"
    assert outcomes(ran)["placement"] == "failed"
    assert "passed" not in outcomes(ran).values()


def test_a_missing_graph_is_bad_input_and_no_verdict():
    ran = harness("accept", "--model", "absent.onnx")
    assert (ran.json["error"]["code"], ran.status) == ("bad_input", 2)


def test_bench_times_the_graph_and_runs_no_text_sweep():
    ran = harness("bench", "--model", graphs.dense(batch="n"), "--dim", "n=3", "--runs", 2)

    timed = [record for record in ran.json["records"] if record["kind"] == "benchmark"]
    assert [it["name"] for it in timed] == ["graph_latency", "graph_transport", "graph_load"]
    assert {(it["params"]["graph"], it["params"]["dim_n"]) for it in timed} == {("dense.onnx", 3)}
    assert ran.status == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_text_model_and_a_graph_share_a_run(tiny_model, order):
    models = [("--model", tiny_model), ("--model", graphs.dense())][::order]
    ran = harness("accept", *models[0], *models[1], "--only", "startup,placement")

    assert [case["task"] for case in ran.json["cases"]] == ["text-generation", "graph"][::order]
    assert ran.status == 0
