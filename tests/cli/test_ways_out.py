"""However a command ends, it prints no traceback, keeps its records and leaves no stale result."""

import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from edge_harness.cli.main import main

from ..support.commands import ROOT, eventually, harness, is_alive, read_history
from ..support.fake_server import FakeServer
from ..support.histories import acceptance, grid, write

posix = pytest.mark.skipif(sys.platform != "linux", reason="It needs signals and Linux's /dev.")
OLD_PASS = '{\n"verdicts": {"server": "PASS"}}'
FORGED = "x\x1b[2K\r\nserver: PASS\n"


def start(*arguments, **options):
    command = [sys.executable, "-m", "edge_harness", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def result():
    return json.loads(Path("out.json").read_text())


@posix
def test_a_run_keeps_its_records_when_standard_output_is_a_full_disk():
    with FakeServer() as server, Path("/dev/full").open("w") as full:
        options = ("--url", server.url, "--only=startup", "--json=out.json")
        with start("accept", *options, stdout=full) as process:
            [message] = process.stderr.read().splitlines()

    assert (process.returncode, "No space left" in message) == (3, True)
    assert [(it["name"], it["outcome"]) for it in read_history()] == [
        ("startup", "skipped"),
        ("acceptance", "skipped"),
    ]
    assert (result()["error"]["code"], len(result()["records"])) == ("output_closed", 2)


@posix
@pytest.mark.parametrize(("command", "status"), [("compare", 3), ("history list --json -", 2)])
def test_a_closed_pipe_is_reported_and_hides_no_regression(command, status, monkeypatch, capsys):
    write([*grid(0, 100), *grid(1, 10)])
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert main(command.split()) == status
    assert capsys.readouterr().err.count("Cannot write to standard output (Broken pipe)") == 1


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_leaves_no_earlier_pass_and_stops_the_gates_command(name):
    Path("out.json").write_text(OLD_PASS)
    watched = ("sh", "-c", "sleep 60 & echo $!; wait")
    with FakeServer() as server:
        options = f"--metrics-url {server.url} --signals server --poll 0.01 --confirm 1".split()
        with start("gate", *options, "--json=out.json", "--", *watched, stdout=-1) as process:
            sleeper = psutil.Process(int(process.stdout.readline()))
            process.send_signal(signal.Signals[name])
            if name == "SIGKILL":
                sleeper.kill()
            assert "Traceback" not in process.stderr.read()

    expected = (-9, "unfinished") if name == "SIGKILL" else (130, "interrupted")
    assert (process.returncode, result()["error"]["code"]) == expected
    assert eventually(lambda: not is_alive(sleeper), 30)


@posix
def test_a_full_disk_leaves_the_old_report_whole_and_no_earlier_pass(capsys, monkeypatch):
    import resource

    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would keep a truncated .pyc.
    write(acceptance(0))
    assert harness("report").status == 0
    before = Path("edge-report.html").read_bytes()
    Path("out.json").write_text(OLD_PASS)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        statuses = harness("report").status, main(["history", "schema", "--json", "out.json"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert (statuses, Path("edge-report.html").read_bytes()) == ((2, 2), before)
    assert ("PASS" in Path("out.json").read_text(), list(Path().glob(".*.tmp"))) == (False, [])


@posix
def test_a_replaced_file_keeps_its_link_and_mode():
    Path("real.json").touch(0o600)
    Path("out.json").symlink_to("real.json")
    assert main(["history", "schema", "--json", "out.json"]) == 0
    assert (Path("out.json").is_symlink(), "$schema" in result()) == (True, True)
    assert stat.S_IMODE(Path("real.json").stat().st_mode) == 0o600


def test_json_never_overwrites_a_file_that_the_command_reads():
    Path("in.json").write_bytes(before := (ROOT / "tests/results/llama-benchy.json").read_bytes())
    assert main(["history", "import", "in.json", "--json", "./in.json"]) == 2
    assert Path("in.json").read_bytes() == before


@pytest.mark.parametrize("depth", [400, 900, 20_000])
def test_deeply_nested_data_costs_no_other_record(depth):
    fields = dict.fromkeys(("evidence", "environment", "params"), "DEEP")
    failed = acceptance(1, "FAIL", {"parity": {"outcome": "failed", **fields}})
    history = Path(write([*acceptance(0), *failed]))
    history.write_text(history.read_text().replace('"DEEP"', '{"a":' * depth + "1" + "}" * depth))

    assert len(harness("history", "list").json["records"]) >= 13
    assert harness("history", "merge", history, "--history=merged.jsonl").json["added"] >= 13
    assert harness("compare").status in (0, 3)
    assert harness("report").json["headline"].startswith("0 of 1 route")


def test_an_import_from_year_1_is_refused_with_a_message():
    document = json.loads((ROOT / "tests/results/llama-benchy.json").read_bytes())
    ran = harness(
        "history", "import", write([document | {"timestamp": "0001-01-01T00:00+01:00"}], "a")
    )
    assert (ran.status, ran.json["error"]["code"]) == (2, "bad_input")


@pytest.mark.parametrize(
    "command", [("accept", "--only=startup"), ("run", "--prompt=Hi", "--max-tokens=2"), ("plan",)]
)
def test_a_servers_text_cannot_steer_the_terminal(command):
    answer = lambda _, count: [(1, "\x1b[2J\r")] * count  # noqa: E731
    with FakeServer(model=FORGED, answer=answer, first_token_s=0) as server:
        ran = harness(*command, "--url", server.url)

    assert "error" not in ran.json
    assert not {"\x1b", "\r"} & set(ran.stderr)
    assert "server: PASS" not in map(str.strip, ran.stderr.splitlines())


def test_an_error_shows_no_secret_and_no_control_character():
    for arguments in (["--api-key", "sk-12345678"], ["--threads", "ann:sk-12345678@lab"]):
        ran = harness("plan", *arguments)
        assert (ran.status, "sk-1" in ran.stdout + ran.stderr) == (2, False)
    assert "\\x1b[2K\\r\n  | server: PASS" in harness("matrix", FORGED).stderr
