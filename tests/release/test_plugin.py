"""The pytest plugin and the release's examples, run as in a user's repository."""

import json
import os
import re
import shutil
from importlib.metadata import distribution
from pathlib import Path

import pytest

from ..support.commands import ROOT, python, read_history, run_pytest
from ..support.fake_server import FakeServer
from ..support.graphs import dense
from .runs import CRITERIA, DATA, FAST, QUICK_GATE, as_option, pinned

MARKERS = ("m0", *CRITERIA, "edge_benchmark", "soak", "peers")
UNPREFIXED = ("route", "require-route", "clean-window")
PARSED = {"cpu-offload": 1 << 30, "memory-limit": 8 << 30}


def collected(*options, cwd=ROOT):
    ran = run_pytest("--collect-only", "-q", "--strict-markers", *options, cwd=cwd)
    assert ran.status == 0, ran.stdout + ran.stderr
    return {line for line in ran.stdout.splitlines() if re.match(r"\S*::test_", line)}


@pytest.fixture(scope="module")
def project(tiny_model, tmp_path_factory):
    """The run of data/project/test_fixtures.py, and its records by name."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(DATA / "project" / "test_fixtures.py", folder)
    dense(folder / "dense.onnx", batch="batch")
    cell = "--edge-prompt-tokens 600 --edge-gen-tokens 4 --edge-concurrency 2"
    gate = f"--clean-window {QUICK_GATE.replace('--', '--edge-')} --edge-metrics-url"
    with pytest.MonkeyPatch.context() as patch, FakeServer() as server:
        for name in [it for it in os.environ if it.startswith(("EDGE_HARNESS_", "PYTEST_XDIST_"))]:
            patch.delenv(name)
        patch.setenv("EDGE_HARNESS_CACHE", str(folder / "cache"))
        options = f"--strict-markers --edge-max-tokens 64 {cell} {gate} {server.url}".split()
        ran = run_pytest(f"--edge-model={tiny_model}", *options, cwd=folder)
    return ran, {each["name"]: each for each in read_history(folder / "edge-history.jsonl")}


def test_the_entry_point():
    plugins = distribution("edge-harness").entry_points.select(group="pytest11")
    assert "edge_harness.plugin" in plugins.names


def test_a_users_tests_are_recorded(project):
    ran, records = project
    passed = ("route", "plan", "engine", "graph", "record")

    assert ran.status == 1
    assert {name: (each["kind"], each["outcome"]) for name, each in records.items()} == {
        **{f"fixtures.{name}": ("criterion", "passed") for name in passed},
        "fixtures.unverified": ("criterion", "skipped"),
        "fixtures.fails": ("criterion", "failed"),
        "fixtures.breaks": ("criterion", "error"),
        "window": ("benchmark", "passed"),
        "cell": ("benchmark", "passed"),
        "TestMarked.speed": ("benchmark", "passed"),
        "acceptance": ("run", "failed"),
        "benchmarks": ("run", "passed"),
    }, ran.stdout
    assert "not seen" in records["fixtures.unverified"]["reason"]
    for name, code, status in [("fails", "failed", 3), ("breaks", "harness_broke", 1)]:
        error = records[f"fixtures.{name}"]["evidence"]["error"]
        assert (error["code"], error["exit_status"]) == (code, status)


def test_edge_record(project):
    record = project[1]["fixtures.record"]
    evidence = {"colour": "red", "shape": "round", "size": 3, "summary": "all seen"}
    metric = {"unit": "s", "better": "lower", "values": [1, 2, 3], "definition": "ours"}

    assert record["evidence"].items() >= evidence.items()
    assert record["metrics"]["wait_s"].items() >= metric.items()
    assert record["params"]["size"] == "small"
    assert "all seen" in project[0].stdout


def test_edge_window(project):
    record = project[1]["window"]
    assert (record["window"]["clean"], len(record["metrics"]["time_s"]["values"])) == (True, 3)


@pytest.mark.parametrize("source", ["options", "profile"])
def test_every_setting_reaches_edge_settings(source):
    shutil.copy(DATA / "project" / "test_settings.py", ".")
    settings = pinned("settings.toml")
    with FakeServer() as server:
        settings |= {"url": server.url, "metrics-url": f"{server.url}/metrics"}
        text = (DATA / "settings.toml").read_text().replace("{url}", server.url)
        Path("lab.toml").write_text(text if source == "profile" else "")
        options = []
        if source == "options":
            del settings["temperature"], settings["seed"]  # Only `run` has these options.
            options = [
                as_option(f"--{name}" if name in UNPREFIXED else f"--edge-{name}", value)
                for name, value in settings.items()
            ]
        Path("names.txt").write_text(" ".join(settings))
        ran = run_pytest("--edge-host-profile=lab.toml", *options)

    assert Path("seen.json").exists(), ran.stdout + ran.stderr
    assert json.loads(Path("seen.json").read_text()) == settings | PARSED


def test_the_criterias_ids():
    expected = {f"acceptance/test_{name}.py::test_{name}[ort-cpu]" for name in CRITERIA}
    assert collected("-m", "m0") == expected


def test_ids_with_several_routes_and_a_criterions_marker():
    assert collected("-m", "parity", "--route", "ort-cpu,torch-cpu", "--route", "server") == {
        f"acceptance/test_parity.py::test_parity[{route}]"
        for route in ("ort-cpu", "torch-cpu", "server")
    }


def test_the_benchmarks_ids(tiny_model):
    options = (f"--edge-model={tiny_model}", "--edge-benchmarks=sweep,graph,soak")
    assert collected("benchmarks", *options) >= {
        *(f"benchmarks/test_sweep.py::test_sweep[ort-cpu-256in-32out-x{n}]" for n in (1, 2, 4)),
        "benchmarks/test_soak.py::test_soak[ort-cpu-256in-32out-x4]",
        "benchmarks/test_graph.py::test_graph_latency[ort-cpu]",
        "benchmarks/test_graph.py::test_graph_transport[ort-cpu]",
        "benchmarks/test_graph.py::test_graph_load[ort-cpu]",
    }


def test_markers_and_pytests_statuses():
    marks = "".join(f"@pytest.mark.{name}\n" for name in MARKERS)
    tests = f"import pytest\n{marks}def test_marked(): pass\ndef test_own(edge_route): pass\n"
    Path("test_own.py").write_text(tests)
    missing = run_pytest("--route", "server", "--strict-markers")

    assert (missing.status, "NOT RUN" in missing.stdout) == (0, True)
    assert run_pytest("--route", "server", "--require-route").status == 1
    assert run_pytest("--route", "zzzz", "--require-route").status == 4


@pytest.fixture
def examples(tiny_model):
    """The release's examples, with the tiny model in place of the default one."""
    shutil.copytree(DATA / "examples", ".", dirs_exist_ok=True)
    profile = Path("edge-harness.toml")
    profile.write_text(f"model = '{tiny_model}'\n{profile.read_text()}")
    return profile


def test_the_example_tests(examples):
    """The tiny model does not know Paris. The server does."""
    with FakeServer(**FAST, answer=lambda _, count: [(80, "Paris")] * count) as server:
        table = f'[routes.server]\nurl = "{server.url}"\nmodel = "{server.model}"\n'
        examples.write_text(examples.read_text() + table)
        ran = run_pytest("--route", "small-context", "--route", "server")
    records = {(each["route"], each["name"]): each for each in read_history()}

    assert ran.status == 1
    assert records["server", "assistant.knows_paris"]["outcome"] == "passed"
    ignorant = records["small-context", "assistant.knows_paris"]
    assert (ignorant["evidence"]["error"]["code"], ignorant["params"]["max_model_len"]) == (
        "failed",
        512,
    )
    for route in ("small-context", "server"):
        assert len(records[route, "first_token"]["metrics"]["ttft_s"]["values"]) == 6


def test_the_example_tests_with_the_criteria(examples):
    names = {each.partition("::")[2] for each in collected("--edge-with-criteria", cwd=".")}
    assert names == {f"test_{name}[ort-cpu]" for name in ("knows_paris", "first_token", *CRITERIA)}


def test_the_example_script(examples):
    ran = python("-X", "utf8", "stream.py", "Name a river.")
    assert ran.status == 0, ran.stderr
    assert re.match(r"[1-9]\d* tokens; ", ran.last_line)
