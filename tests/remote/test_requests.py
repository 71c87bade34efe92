"""What the laptop does, and refuses, for a board. Here the board is only a folder."""

import json
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from edge_harness.config.settings import Settings
from edge_harness.remote.agent.files import DigestCache
from edge_harness.remote.agent.link import CallFailed
from edge_harness.remote.agent.storage import Storage
from edge_harness.remote.board import Board
from edge_harness.remote.command_line import CommandLine
from edge_harness.remote.host_run import HostRun
from edge_harness.remote.records import fetch_records, history_on
from edge_harness.remote.requests import dispatch
from edge_harness.remote.requests.files import FileRequests
from edge_harness.routes import setup
from edge_harness.routes.registry import installed_routes
from edge_harness.routes.route import BOARD_PROCESSOR, PHONEMISER

from ..support.commands import read_history


@pytest.fixture
def board():
    storage = Storage(cache := Path("board").absolute())
    places = {"cache": cache.as_posix(), "scratch": storage.scratch.as_posix(), "profile": ""}
    storage.places = lambda: places
    link = SimpleNamespace(call=lambda op, **arguments: getattr(storage, op)(**arguments))
    return Board("pi", link, DigestCache(Path("digests.json")))


@pytest.fixture
def ask(board, monkeypatch):
    """Return a function that answers a request. Nothing is really installed."""
    for name in ("describe_python", "install_wheels", "install_conda"):
        monkeypatch.setattr(dispatch, name, lambda *_: None)
    with ExitStack() as end:
        requests = dispatch.BoardRequests(board, None, {}, Settings(), end)
        yield lambda name, **given: json.loads(requests.answer(json.dumps([name, given]).encode()))


def write(path, text="{}"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path).absolute()


def test_every_routes_packages_are_installed(ask, monkeypatch):
    replies = []
    monkeypatch.setattr(setup.laptop, "ask", lambda *a, **k: replies.append(ask(*a, **k)))
    monkeypatch.setattr(setup, "nvidia_driver", lambda: None)
    routes = [*installed_routes().values(), BOARD_PROCESSOR, PHONEMISER]
    for route in routes:
        setup._install_from_laptop(route, SimpleNamespace(executable="python3"), Path("env"))
    replies.append(ask("install_conda", spec="llama.cpp * cpu*", folder="", nvidia_driver=None))

    assert replies == [{"value": None}] * (len(routes) + 1)


@pytest.mark.parametrize(
    "wheels",
    [
        {"requirements": ["-r notes.txt"]},
        {"requirements": [], "without_deps": ["./project"]},
        {"requirements": [], "uv_options": ["--no-binary=:all:"]},
    ],
)
def test_wheels_that_no_route_lists_are_refused(ask, wheels):
    assert ask("install_wheels", wheels=wheels, python="", folder="")["error"] == "BadInput"


def test_a_conda_package_that_no_route_lists_is_refused(ask):
    reply = ask("install_conda", spec="./own::llama.cpp", folder="", nvidia_driver=None)

    assert reply["error"] == "BadInput"


def test_a_quantised_graph_cannot_be_written_outside_its_export(ask, board):
    call = {"checkpoint": "", "output": "", "precision": "a8w8", "in_7_bits": False}
    reply = ask(
        "export",
        **{"description": "", "service": "quantise", "needed_bytes": 0, "entry": "", "staging": ""},
        call={**call, "graphs": {"../model": f"{board.scratch}/model.onnx"}},
        checkpoint={"folder": board.scratch},
    )

    assert "not the name of a graph" in reply["message"]


def test_a_local_folder_is_used_only_if_the_command_sent_it(board):
    folder = write("private/config.json").parent
    write(f"{board.mirrored(folder)}/config.json")

    with ExitStack() as end:
        files = FileRequests(board, end)
        assert files.local_copy(board.mirrored(folder)).is_relative_to(files.scratch)
        board.send(folder, None, board.mirrored(folder))
        assert files.local_copy(board.mirrored(folder)) == folder


@pytest.mark.parametrize(
    ("asked", "listed"), [(None, "../a"), (None, ".git/config"), (["a"], "b"), (["a", "../b"], "a")]
)
def test_a_listing_with_other_files_is_refused(board, asked, listed):
    board.call = lambda *_, **__: {listed: "digest"}

    with pytest.raises(CallFailed):
        board.digests_in("out", asked)


def test_an_input_in_the_output_folder_is_left_as_it_is(board, monkeypatch):
    model = write("out/model.bin")
    board.send(model.parent, None, there := board.mirrored(model.parent))
    write(f"{there}/profile.json")
    line, before = CommandLine("place", ["place", "--profile-dir=out"], ()), model.stat().st_ino
    monkeypatch.setattr("edge_harness.remote.host_run.SshConnection", lambda *_: None)
    job = SimpleNamespace(line=line, ssh_config=None, has_several_hosts=False)
    HostRun("pi", "pi", job, print)._fetch_outputs(board)

    assert Path("out/profile.json").exists()
    assert model.stat().st_ino == before


def test_records_wait_on_the_board_while_their_history_cannot_be_written(board):
    record = {"schema": 1, "kind": "criterion", "run_id": "1", "ts": "2026-01-01T00:00:00Z"}
    record |= {"host": "pi", "route": "ort-cpu", "model": None, "name": "a", "outcome": "passed"}
    (earlier := Path("earlier.jsonl").absolute()).mkdir()
    write(history_on(board, earlier), json.dumps(record) + "\n")

    fetch_records(board, Path("now.jsonl"))
    earlier.rmdir()
    fetch_records(board, Path("now.jsonl"))

    assert read_history(earlier) == [record]
