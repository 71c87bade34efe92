"""Several models in one run: each route and model gets its own verdict, records and report row."""

import re
import shutil
from pathlib import Path

import pytest

from ..support.commands import ROOT, harness, harness_process, read_history, run_pytest
from ..support.fake_server import FakeServer


@pytest.fixture
def models(tiny_model):
    """Copies of the tiny model. The graph of `broken` is cut short."""
    for name in ("good, really", "twin", "broken"):
        shutil.copytree(tiny_model, name)
    Path("broken/model.onnx").write_bytes(Path("broken/model.onnx").read_bytes()[:100])


def given(*names, flag="--model"):
    return [f"{flag}={name}" for name in names]


def verdicts(ran):
    return [(case["route"], case["model"], case["verdict"]) for case in ran.json["cases"]]


def closings():
    return [
        (it["model"], it["evidence"]["verdict"]) for it in read_history() if it["kind"] == "run"
    ]


@pytest.mark.usefixtures("models")
def test_each_model_gets_a_verdict_and_the_route_gets_the_worst():
    names = ("broken", "good, really", "broken")
    ran = harness("accept", *given(*names), "--only", "startup")

    assert (ran.status, ran.json["verdicts"]) == (2, {"ort-cpu": "FAIL"})
    assert closings() == [("broken", "FAIL"), ("good, really", "INCOMPLETE")]
    assert ran.json["cases"][1] == {
        "route": "ort-cpu",
        "model": "good, really",
        "task": "text-generation",
        "dtype": "float32",
        "verdict": "INCOMPLETE",
    }
    for line in ("ort-cpu: good, really in float32", "ort-cpu, broken: FAIL"):
        assert f"\n{line}" in ran.stderr


@pytest.mark.usefixtures("models")
def test_a_bad_second_model_does_not_cost_the_first_its_verdict():
    sizes = "--benchmarks sweep --prompt-tokens 8 --gen-tokens 4 --concurrency 1 --runs 1"
    ran = harness("bench", *given("twin", "broken", "./absent"), *sizes.split())

    assert (ran.status, ran.json["verdicts"]) == (2, {"ort-cpu": "FAIL"})
    assert closings() == [("twin", "PASS"), ("broken", "FAIL"), ("./absent", "FAIL")]


@pytest.mark.usefixtures("models")
def test_one_model_is_loaded_at_a_time_and_an_interrupt_keeps_earlier_verdicts():
    Path("edge-harness.toml").write_text("model = ['good, really', 'twin']")
    Path("test_mine.py").write_text("""
import psutil, pytest
workers = []

@pytest.mark.parametrize("how", [lambda: 1], ids=["relu"])
def test_alone(edge_engine, how):
    assert not any(map(psutil.pid_exists, workers))
    workers.append(edge_engine.worker.pid)

def test_stop(edge_settings):
    if edge_settings.model.endswith("twin"):
        raise KeyboardInterrupt
""")
    assert run_pytest().status == 2

    records = read_history()
    assert [(Path(it["model"]).name, it["name"], it["outcome"]) for it in records] == [
        ("good, really", "mine.alone", "passed"),
        ("good, really", "mine.stop", "passed"),
        ("good, really", "acceptance", "skipped"),
        ("twin", "mine.alone", "passed"),
    ]
    assert records[0]["params"]["how"] == records[3]["params"]["how"] == "ort-cpu-relu"


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["c", "c"], ["server"]),
        (["org/c", "d"], ["server-c", "server-d"]),
        (["x/c", "y/c"], ["server-c-1", "server-c-2"]),
    ],
)
def test_the_command_line_replaces_the_profiles_models(names, ids):
    Path("edge-harness.toml").write_text("[routes.server]\nmodel = ['a', 'b']")
    options = ("--route=server", *given(*names, flag="--edge-model"))
    ran = run_pytest(ROOT / "acceptance/test_parity.py", "--collect-only", "-q", *options)
    assert re.findall(r"test_parity\[(.*)\]", ran.stdout) == ids


def test_a_server_is_one_case_and_a_missing_route_is_one_for_each_model(monkeypatch):
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_CPU", "absent")
    with FakeServer() as server:
        routes = ("--route", "ort-cpu,server", "--url", server.url)
        ran = harness("accept", *routes, *given("a", "b"), "--only", "startup")

    assert verdicts(ran) == [
        ("ort-cpu", "a", "NOT RUN"),
        ("ort-cpu", "b", "NOT RUN"),
        ("server", server.model, "INCOMPLETE"),
    ]


@pytest.mark.usefixtures("models")
def test_plan_and_run_take_the_last_model_with_a_warning():
    planned = harness_process("plan", "--route=ort-cpu", *given("twin", "broken", "twin"))
    run = ("run", "--route=ort-cpu", "--prompt=Hi", "--max-tokens=1")
    ran = harness(*run, *given("broken", "twin"))

    assert (planned.json["model"], ran.json["plan"]["model"]) == ("twin", "twin")
    assert all("only the last is used: twin" in each.stderr for each in (planned, ran))
    assert "only the last" not in harness(*run, *given("twin", "twin")).stderr


@pytest.mark.parametrize("value", ["[]", "['a', 1]", "['a', '']"])
def test_a_bad_list_of_models_is_refused(value):
    Path("edge-harness.toml").write_text(f"model = {value}")
    ran = harness("accept")
    assert (ran.status, '"model" must be' in ran.stderr) == (2, True)


@pytest.mark.usefixtures("models")
def test_the_default_graph_counts_in_each_case_and_once_in_its_series():
    ran = harness("bench", *given("twin", "good, really"), "--benchmarks=graph", "--runs=1")
    assert closings() == [("twin", "PASS"), ("good, really", "PASS")], ran.stderr

    compared = [(it["model"], it["name"]) for it in harness("compare").json["comparisons"]]
    assert compared == [("mlp.onnx", f"graph_{name}") for name in ("latency", "transport", "load")]
