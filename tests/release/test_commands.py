"""The command line: options, JSON and exit statuses."""

import json
import re
import signal
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from ..support.commands import eventually, harness, python
from ..support.fake_server import FakeServer
from .runs import CRITERIA, QUICK_GATE, as_option, key_paths, pinned, pinned_paths

KEYS, OPTIONS = pinned("keys.toml"), pinned("options.toml")
ROUTES = {
    *("ort-cpu", "ort-vitisai", "ort-dml", "ort-qnn", "ort-openvino", "ort-webgpu", "ort-cuda"),
    *("torch-cpu", "torch-cuda", "torch-dml", "vllm-cpu", "vllm-cuda", "win-cuda", "server"),
}
# Every other run exits with 0.
STATUSES = {
    **dict.fromkeys(["accept_missing", "bad_option", "gate_no_window", "place_refused"], 2),
    **dict.fromkeys(["plan_refused", "run_refused", "setup_refused"], 2),
    **dict.fromkeys(["accept_server", "compare", "external_wrong", "gate_failed_command"], 3),
    **dict.fromkeys(["parity", "run_server_broken"], 3),
}


@pytest.mark.parametrize("name", OPTIONS["commands"])
def test_a_command_takes_its_options(name):
    """An unknown option at the end keeps it from running, and must be the only complaint."""
    values = pinned("settings.toml") | OPTIONS["values"]
    options = OPTIONS["commands"][name].split()
    given = [as_option(f"--{option}", values[option]) for option in options]
    ran = harness(*name.split(), *OPTIONS["operands"].get(name, "").split(), *given, "--zzzz")

    assert (ran.status, ran.json["error"]["code"]) == (2, "bad_input")
    assert set(re.findall(r"--([a-z-]+)", ran.json["error"]["message"])) - {"help"} == {"zzzz"}


@pytest.mark.parametrize("run", KEYS["commands"])
def test_exit_status_and_json_keys(runs, run):
    ran = getattr(runs, run)

    assert ran.status == STATUSES.get(run, 0), ran.stderr
    assert pinned_paths(KEYS["commands"][run]) - key_paths(ran.json) == set()


@pytest.mark.parametrize(
    ("run", "name"), [(run, name) for run, names in KEYS["records"].items() for name in names]
)
def test_a_record_has_its_keys(runs, run, name):
    records = [each for each in getattr(runs, run).json["records"] if each["name"] == name]
    expected = pinned_paths(KEYS["record"]) | pinned_paths(KEYS["records"][run][name])

    assert expected - set().union(*map(key_paths, records)) == set()


@pytest.mark.parametrize(
    ("run", "verdicts"),
    [
        ("accept", {"ort-cpu": "PASS"}),
        ("accept_server", {"server": "FAIL"}),
        ("accept_missing", {"server": "NOT RUN"}),
        ("parity", {"server": "INCOMPLETE"}),
        ("bench", {"ort-cpu": "PASS"}),
        ("bench_server", {"server": "PASS"}),
    ],
)
def test_verdicts(runs, run, verdicts):
    document = getattr(runs, run).json
    [closing] = [each for each in document["records"] if each["kind"] == "run"]

    assert document["verdicts"] == verdicts == {closing["route"]: closing["evidence"]["verdict"]}
    assert {each["run_id"] for each in document["records"]} == {document["run_id"]}


@pytest.mark.parametrize(
    ("run", "code"),
    [
        ("bad_option", "bad_input"),
        ("gate_no_window", "no_window"),
        ("place_refused", "no_runnable_device"),
        ("plan_refused", "budget_exceeds_device"),
        ("run_refused", "budget_exceeds_device"),
        ("run_server_broken", "server_failed"),
        ("setup_refused", "route_unavailable"),
    ],
)
def test_codes(runs, run, code):
    document = getattr(runs, run).json
    assert (document.get("error") or document["refusals"][-1])["code"] == code


def test_the_closing_table(runs):
    for criterion in CRITERIA:
        assert re.search(rf"^\W*{criterion}\W+passed\b", runs.accept.stderr, re.MULTILINE)
    assert "ort-cpu: PASS on cpu" in map(str.strip, runs.accept.stderr.splitlines())


def test_parity_runs_that_criterion_alone(runs):
    assert set(runs.parity.records) == {"parity", "acceptance"}


def test_route_names(runs):
    assert {route["name"] for route in runs.routes.json["routes"]} >= ROUTES


def test_the_gate_gives_its_commands_status(runs):
    assert runs.gate_failed_command.json["command_status"] == 7


def test_plan_reads_what_devices_wrote(runs, tiny_model):
    Path("laptop.json").write_text(runs.devices.stdout)
    ran = harness("plan", "--hardware", "laptop.json", "--model", tiny_model, "--device", "cpu")
    assert (ran.status, ran.json["admitted"], ran.json["route"]) == (0, True, "ort-cpu")


def test_the_installed_command_gives_its_version():
    [script] = distribution("edge-harness").entry_points.select(group="console_scripts")
    ran = python("-m", "edge_harness", "--version")

    assert script.name == "edge-harness"
    assert re.fullmatch(r"edge-harness \d\S+\n", ran.stdout)


@pytest.mark.skipif(sys.platform == "win32", reason="It sends SIGINT.")
def test_an_interrupted_command_exits_with_130_and_writes_its_json_file():
    with FakeServer(running=1) as server:
        options = f"--metrics-url {server.url} {QUICK_GATE} --window-timeout 60 --json out.json"
        with subprocess.Popen(
            [sys.executable, "-m", "edge_harness", "gate", *options.split()]
        ) as it:
            assert eventually(lambda: len(server.authorizations) > 3, 60)
            it.send_signal(signal.SIGINT)

    assert it.returncode == 130
    assert json.loads(Path("out.json").read_text())["error"]["code"] == "interrupted"
