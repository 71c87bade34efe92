"""--ssh against real SSH servers. The boards are offline, and have only a bare Python 3.10."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from edge_harness.config.cache import CACHE_VARIABLE
from edge_harness.remote import connection
from edge_harness.remote.agent.files import DigestCache
from edge_harness.remote.agent.link import AgentLink, LinkLost
from edge_harness.remote.board import Board
from edge_harness.remote.installing import describe_python
from edge_harness.remote.requests.dispatch import BoardRequests
from tests.support import graphs
from tests.support.commands import eventually, harness, harness_process, is_alive, read_history
from tests.support.quantised import write_quantisable
from tests.support.stand_in_hub import REPO, serving_hub
from tests.support.task_models import write_classifier, write_pictures

from .boards import lab_in

SHORT = ("--max-tokens=8", "--max-model-len=1024", "--threads=1")
ANY_WINDOW = ("--signals=cpu", "--max-foreign-cpu=1000", "--confirm=1", "--poll=0.01")
TOKEN = "hf_0123456789abcdefghijklmnop"
AWKWARD = ["a b", "$(touch x)", "`id`;*", 'it\'s "so"', "%PATH% & ^|<>!", "", "模型\\", "a\nb"]
ECHO = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


@pytest.fixture(scope="module")
def lab(built, tmp_path_factory):
    with lab_in(tmp_path_factory.mktemp("lab"), built("sshd")) as lab:
        yield lab


@pytest.fixture(scope="module")
def jetson(lab):
    return lab.add_board("jetson")


@pytest.fixture(scope="module")
def first_contact(lab, jetson, forked_helpers, tmp_path_factory):
    """Accept a model from the hub on the empty board. The other tests reuse its installation."""
    folder = tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as patch:
        with serving_hub(write_quantisable(folder / "repo"), patch):
            patch.chdir(folder)
            for name, value in {CACHE_VARIABLE: lab.folder / "laptop", **forked_helpers}.items():
                patch.setenv(name, str(value))
            patch.setenv("HF_TOKEN", TOKEN)
            model = (f"--model={REPO}", "--dtype=int4")
            command = ("accept", *lab.options("jetson"), *model, "--threads=1")
            first, history, copies = harness_process(*command), read_history(), copies_on(jetson)
            second = harness_process(*command, "--only=startup")
        return SimpleNamespace(
            ran=first, history=history, second=second, copies=(copies, copies_on(jetson))
        )


@pytest.fixture(autouse=True)
def laptop_cache(isolated, lab, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(lab.folder / "laptop"))


def board_like(lab, jetson, name):
    """Add a board that shares the first board's installation, but not its files or records."""
    board = lab.add_board(name)
    (board.cache / "ssh").mkdir(parents=True)
    for part in ("envs", "ssh/envs", "ssh/harness", *jetson.cache.glob("ssh/python-*")):
        source = jetson.cache / part
        (board.cache / source.relative_to(jetson.cache)).symlink_to(source)
    return board


def copies_on(board):
    """Return the files that were sent, each with the time when it was written."""
    files = [*board.cache.glob("ssh/files/**/*"), *board.cache.glob("exports/*/*")]
    return {path: path.stat().st_ctime_ns for path in files if path.is_file()}


def children_with(text, parent=None):
    """Return the live children with this text in their command. Any child may end meanwhile."""
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            if text in " ".join(child.cmdline()) and is_alive(child):
                found.append(child)
    return found


def ssh_clients():
    return children_with("RemoteCommand=none")


def records_on(board):
    files = board.cache.glob("ssh/records/*/*.jsonl")
    return [(it["run_id"], it["name"]) for file in files for it in read_history(file)]


def test_accept_passes_from_an_empty_cache_with_no_pytorch_there(first_contact, jetson):
    ran, history = first_contact.ran, first_contact.history
    assert (ran.status, ran.json["verdicts"]) == (0, {"ort-cpu": "PASS"}), ran.stderr
    parity = ran.records["parity"]
    assert history == ran.json["records"]
    assert {record["host"] for record in history} == {"jetson"}
    assert parity["environment"]["interpreter"].startswith(str(jetson.cache))
    assert {"kl_source", "kl_dequantised"} <= parity["metrics"].keys()
    assert "has Python 3.10" in ran.stderr
    assert not list(jetson.home.glob("**/site-packages/torch"))
    assert not list(jetson.cache.glob("ssh/files/**/*.safetensors"))
    assert eventually(lambda: not jetson.processes(), 60)


def test_a_second_run_sends_no_file(first_contact):
    before, after = first_contact.copies

    assert first_contact.second.status == 0
    assert "sending" not in first_contact.second.stderr
    assert after == before != {}


def test_a_wrong_model_fails_against_the_reference_on_the_laptop(
    first_contact, lab, tiny_checkpoint, tiny_model
):
    other = Path(shutil.copytree(tiny_checkpoint, "other"), "config.json")
    other.write_text(json.dumps(json.loads(other.read_text()) | {"rope_theta": 100.0}))
    ran = harness(
        "parity", *lab.options("jetson"), "--model", tiny_model, "--reference=other", *SHORT
    )

    assert (ran.status, ran.records["parity"]["outcome"]) == (3, "failed")
    assert "source" in ran.records["parity"]["reason"]
    assert {record["model"] for record in read_history()} == {str(tiny_model)}


def test_a_classifier_is_quantised_and_checked_with_the_laptop(first_contact, lab, jetson):
    model, data = write_classifier(Path("classifier")), write_pictures(Path("pictures"), 6)
    options = ("--model", model, "--data", data, "--dtype=a16w8", "--only=parity", "--threads=1")
    ran = harness("accept", *lab.options("jetson"), *options)

    assert (ran.status, ran.records["parity"]["outcome"]) == (0, "passed"), ran.stderr
    assert not list(jetson.cache.glob("envs/*/lib/*/site-packages/torch"))


def test_a_file_is_sent_again_only_if_its_content_changed(first_contact, lab, jetson):
    graph = Path(graphs.dense("模型 (1)/m.onnx"))
    Path(graph.parent, "notes.txt").write_text("Not named by the command.")

    def place():
        ran = harness(
            "place", graph, *lab.options("jetson"), "--route=ort-cpu", "--profile-dir=out"
        )
        assert ran.status == 0, ran.stderr
        return ran, [line for line in ran.stderr.splitlines() if "sending" in line]

    assert place()[1] == ["jetson: sending m.onnx"]
    assert list(Path("out").glob("*.json"))
    assert not list(jetson.cache.glob("ssh/files/**/notes.txt"))
    graph.write_bytes(graph.read_bytes())
    assert place()[1] == []
    graphs.dense(graph, batch=2)
    assert place()[1] == ["jetson: sending m.onnx"]
    graph.unlink()
    assert harness("place", graph, *lab.options("jetson")).status == 2


def test_hosts_run_side_by_side_and_one_that_is_down_stops_no_other(first_contact, lab, jetson):
    board_like(lab, jetson, "pi")
    lab.add_dead_host("down")
    # Each host waits for the other, so that one after the other would never finish.
    Path("meet.py").write_text(
        "import os, pathlib, sys, time\n"
        "name, place = pathlib.Path.home().name, pathlib.Path(sys.argv[1])\n"
        "(place / name).touch()\n"
        "for _ in range(3000):\n"
        "    if len(os.listdir(place)) == 2:\n"
        "        sys.exit(print('met') or name == 'pi')\n"
        "    time.sleep(0.1)\n"
    )
    (place := Path("place").absolute()).mkdir()
    hosts, command = lab.options("down", "jetson", "pi"), ("--", "python3", "meet.py", place)
    ran = python_gate(*hosts, "--json=result.json", *command)
    results = json.loads(Path("result.json").read_text())["hosts"]

    assert ran.returncode == 3, ran.stderr
    assert {"[jetson] met", "[pi] met"} <= set(ran.stdout.splitlines())
    assert results["down"]["error"]["code"] == "host_unreachable"
    assert [results[name]["command_status"] for name in ("jetson", "pi")] == [0, 1]


def python_gate(*arguments):
    command = [sys.executable, "-m", "edge_harness", "gate", *ANY_WINDOW, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_arguments_arrive_as_text_and_no_secret_does(first_contact, lab, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    ran = python_gate(*lab.options("jetson"), "--", "python3", "-c", ECHO, *AWKWARD)
    arguments, environment = json.loads(ran.stdout)

    assert arguments == AWKWARD
    assert TOKEN not in str(environment)
    assert not {"SSH_AUTH_SOCK", "EDGE_HARNESS_LAPTOP"} & environment.keys()


def test_a_windows_board_gets_its_files_and_arguments(lab, wine):
    names = ("WINEPREFIX", "WINEDEBUG", "WINEDLLOVERRIDES", "LANG", "PATH")
    variables = {name: os.environ[name] for name in names}
    # cmd.exe parses the remote command, as it does under Windows's own sshd.
    shell = "wine cmd /c %SSH_ORIGINAL_COMMAND% #"
    places = {"WINEPATH": f"Z:{wine.parent}", CACHE_VARIABLE: f"Z:{lab.folder}/windows/cache"}
    lab.add_board("windows", shell=shell, **variables, **places)
    (script := Path("模型 a.py").absolute()).write_bytes(f"#\x1a\r\n{ECHO}".encode())
    output, ssh = [], connection.SshConnection("windows", lab.config)
    try:
        (link := ssh.open()).start({"output": lambda stream, data: output.append(data)})
        board = Board("windows", link, DigestCache(Path("digests.json")))
        python, here = describe_python(board), board.mirrored(Path())
        board.send(Path(), [script.name], here)
        command = [python.executable, board.mirrored(script), *AWKWARD]
        options = {"env": {}, "link_variable": "LINK", "one_stream": False}
        status = board.call("run", command=command, folder=here, **options)
    finally:
        ssh.close()

    assert (status, python.uv_platform) == (0, "x86_64-pc-windows-msvc")
    assert json.loads(b"".join(output))[0] == AWKWARD
    assert board.original(board.mirrored(script).replace("/", "\\")) == script


def test_an_unknown_host_key_is_refused_as_the_configuration_says(lab):
    board = lab.add_board("stranger", is_known=False)
    ran = harness("devices", *lab.options("stranger"))

    assert (ran.status, ran.json["error"]["code"]) == (2, "host_unreachable")
    assert "Host key verification failed" in ran.stderr
    assert not board.cache.exists()


def test_a_host_without_python_is_told_so(lab):
    (lab.add_board("bare").home / "bin/python3").unlink()
    ran = harness("devices", *lab.options("bare"))

    assert ran.status == 2
    assert "needs Python 3.8 or later" in ran.json["error"]["message"]


def test_records_get_the_laptops_time(first_contact, lab, jetson, tiny_model):
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    clock = {"LD_PRELOAD": library, "FAKETIME": "-400d", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    lab.add_board("slow", home=jetson.home, **clock)
    started = datetime.now(UTC).replace(microsecond=0).timestamp()
    ran = harness("accept", *lab.options("slow"), "--model", tiny_model, "--only=startup", *SHORT)

    assert "slow: its clock is 400 days behind" in ran.stderr
    for record in read_history():
        for when in (record["ts"], record["run_id"].partition("-")[0]):
            assert started <= datetime.fromisoformat(when).timestamp() <= datetime.now().timestamp()


STAGES = {
    "installing": ("unpack", 1, []),
    "sending": ("write", 2, []),
    "exporting": ("export", 1, []),
    "scoring": ("call_reference", 2, ["startup"]),
    "fetching": ("new_records", 2, ["startup"]),
    "confirming": ("mark_fetched", 1, ["startup"]),
}
"""The call at which each stage is cut, which occurrence of it, and the tests that have passed."""


@pytest.mark.parametrize("stage", STAGES)
def test_a_cut_connection_leaves_no_process_and_loses_no_record(
    first_contact, lab, jetson, tiny_checkpoint, tiny_model, monkeypatch, stage
):
    board, (cut_at, occurrence, passed), seen = board_like(lab, jetson, stage), STAGES[stage], []
    earlier = set(children_with("worker"))  # Other tests' fixtures may keep workers.
    if stage == "installing":
        (board.cache / "ssh/harness").unlink()
    if stage == "sending":
        Path(model := shutil.copytree(tiny_model, "model"), "large").write_bytes(bytes(3 << 20))
    else:
        model = tiny_checkpoint if stage == "exporting" else tiny_model

    def cutting(method, name_of):
        def cut_first(self, *arguments, **keywords):
            seen.append(name := name_of(*arguments, **keywords))
            if (name, seen.count(name)) == (cut_at, occurrence):
                for client in ssh_clients():
                    client.kill()
            return method(self, *arguments, **keywords)

        return cut_first

    with monkeypatch.context() as patch:
        patch.setattr(AgentLink, "call", cutting(AgentLink.call, lambda op, **_: op))
        answer = cutting(BoardRequests.answer, lambda data: json.loads(data)[0])
        patch.setattr(BoardRequests, "answer", answer)
        options = ("--model", model, "--reference", tiny_checkpoint, "--only=startup")
        options += ("--only=parity",) * (stage == "scoring")
        ran = harness("accept", *lab.options(stage), *options, *SHORT)

    assert (ran.status, ran.json["error"]["code"]) == (2, "connection_lost"), ran.stderr
    assert eventually(lambda: not board.processes(), 120), board.commands()
    assert eventually(lambda: set(children_with("worker")) <= earlier, 60)
    assert not list(board.cache.glob("ssh/scratch/*"))

    history, finished = Path("edge-history.jsonl").absolute(), records_on(board)
    monkeypatch.chdir(lab.folder)  # The records belong in the history that their run named.
    assert harness("history", "schema", *lab.options(stage)).status == 0
    records = read_history(history)
    assert [(it["run_id"], it["name"]) for it in records] == finished
    criteria = [(it["name"], it["outcome"]) for it in records if it["kind"] == "criterion"]
    assert criteria == [(name, "passed") for name in passed]


def test_a_silent_connection_stops_the_run(first_contact, lab, jetson, monkeypatch, tiny_model):
    monkeypatch.setattr(connection, "SILENCE_S", 6)

    def freeze(*_, **__):
        (client,) = ssh_clients()
        client.suspend()
        # The board must notice by itself, so the laptop may not close the connection.
        monkeypatch.setattr(connection.SshConnection, "cut", lambda _: None)
        monkeypatch.setattr(connection.SshConnection, "close", lambda _: None)
        frozen.append(client)
        return b""

    frozen = []
    monkeypatch.setattr(BoardRequests, "answer", freeze)
    try:
        ran = harness("accept", *lab.options("jetson"), "--model", tiny_model)
        assert (ran.status, ran.json["error"]["code"]) == (2, "connection_lost")
        assert eventually(lambda: not jetson.processes(), 120), jetson.commands()
    finally:
        for client in frozen:
            client.kill()
            client.wait()


def test_a_connection_that_falls_silent_in_a_transfer_is_given_up(lab, jetson, monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_S", 1)
    (link := connection.SshConnection("jetson", lab.config).open()).start({})
    for client in ssh_clients():
        with suppress(psutil.NoSuchProcess):  # A busy host may have been silent for that long.
            client.suspend()

    with pytest.raises(LinkLost):
        link.call("write", pieces=[], data=bytes(1 << 20))  # This is more than the pipe holds.


def test_ctrl_c_stops_the_workers_and_keeps_the_finished_records(
    first_contact, lab, jetson, tiny_model, tiny_checkpoint, monkeypatch
):
    (stuck := Path("stuck.py").absolute()).write_text("import time\ntime.sleep(600)\n")
    monkeypatch.setenv("EDGE_HARNESS_WORKER_REFERENCE", str(stuck))
    command = [sys.executable, "-m", "edge_harness", "accept", *lab.options("jetson"), *SHORT]
    command += ["--model", tiny_model, "--reference", tiny_checkpoint, "--only=startup,parity"]

    def references():
        return children_with(str(stuck), run.pid)

    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as run:
        try:
            assert run.stdout.read(1)  # Output arrives while the run cannot finish.
            assert eventually(references, 300)
            started = references()
        finally:
            os.killpg(run.pid, signal.SIGINT)  # A terminal sends it to ssh too.
            run.communicate(timeout=120)

    assert run.returncode == 130
    criteria = [(it["name"], it["outcome"]) for it in read_history() if it["kind"] == "criterion"]
    assert criteria == [("startup", "passed")]
    assert started
    assert eventually(lambda: not any(map(is_alive, started)), 60)
    assert eventually(lambda: not jetson.processes(), 60), jetson.commands()
