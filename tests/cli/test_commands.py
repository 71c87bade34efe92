import json
from pathlib import Path

import pytest

from edge_harness.cli.main import main
from edge_harness.routes.registry import installed_routes
from edge_harness.tables import escape_controls

from ..support.commands import harness, harness_process, read_history


def test_routes_lists_each_with_an_interpreter_or_a_reason():
    ran = harness("routes")
    routes = {route["name"]: route for route in ran.json["routes"]}

    assert (ran.status, list(routes)) == (0, list(installed_routes()))
    assert routes["ort-cpu"]["available"]
    assert all(
        route["interpreter" if route["available"] else "reason"] for route in routes.values()
    )


def test_run_streams_its_text_and_writes_its_json(tiny_model, capsys):
    options = ["--model", str(tiny_model), "--max-tokens", "12", "--json", "out/run.json"]
    assert main(["run", "--route", "ort-cpu", "--prompt", "Hello", *options]) == 0

    result = json.loads(Path("out/run.json").read_text())
    assert capsys.readouterr().out == escape_controls(result["text"]) + "\n"
    assert len(result["token_ids"]) == result["usage"]["completion_tokens"] == 12
    assert (result["plan"]["route"], result["placement"]["fraction"]) == ("ort-cpu", 1)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["frobnicate"], "bad_input", "invalid choice"),
        (["run"], "bad_input", "--prompt"),
        (["plan", "--memory-limit", "lots"], "bad_input", "--memory-limit must be a size"),
        (["accept", "--only", "party"], "bad_input", "parity"),
        (
            ["run", "--route", "ort-cpu", "--prompt", "x", "--model", "."],
            "config_unreadable",
            "config",
        ),
    ],
)
def test_bad_input_is_one_json_error_and_status_2(arguments, code, said):
    ran = harness(*arguments)
    assert (ran.status, ran.json["error"]["code"]) == (2, code)
    assert said in ran.json["error"]["message"]
    assert "Traceback" not in ran.stderr


def test_an_unwritable_json_file_is_refused_before_the_work(capsys):
    assert main(["accept", "--json", "."]) == 2
    assert "Cannot write --json" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "file", "text"),
    [
        ("place", "model.onnx", "a graph"),
        ("history merge", "lab.jsonl", '{"schema": 1}'),
        ("history import", "llama-benchy.json", '{\n"benchmarks": []}'),
    ],
)
def test_json_taken_for_a_switch_does_not_overwrite_the_operand(command, file, text):
    Path(file).write_text(text)
    assert main([*command.split(), "--json", file]) == 2
    assert Path(file).read_text() == text


def test_json_replaces_an_earlier_result_whatever_its_name():
    for route in ("nowhere", "elsewhere"):
        assert main(["routes", "--route", route, "--json", "result"]) == 2
        assert route in json.loads(Path("result").read_text())["error"]["message"]


def test_a_missing_route_counts_only_when_it_is_named(tiny_model, monkeypatch):
    for name in installed_routes().keys() - {"ort-cpu"}:
        monkeypatch.setenv(installed_routes()[name].variable("PYTHON"), "absent")
    accept = ("accept", "--model", tiny_model, "--only", "placement", "--route")

    everywhere = harness(*accept, "all")
    assert (everywhere.status, everywhere.json["verdicts"]["ort-dml"]) == (0, "NOT RUN")
    assert everywhere.json["records"] == read_history()
    assert harness(*accept, "ort-cpu,ort-dml").status == 2
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_CPU", "absent")
    assert harness(*accept, "all").status == 2


def test_accept_ignores_the_pytest_setup_around_it(tiny_model, monkeypatch):
    Path("conftest.py").write_text("raise SystemExit('not ours')")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--collect-only")
    ran = harness_process("accept", "--model", tiny_model, "--only", "startup")
    assert (ran.status, ran.records["startup"]["outcome"]) == (0, "passed")
