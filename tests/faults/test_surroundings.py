"""Faults outside the stages: other clients, NaN values, the disk, the network and servers."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from edge_harness import BadInput
from edge_harness.config.settings import DEFAULT_MODEL
from edge_harness.models.model import open_files

from ..support import graphs
from ..support.commands import Ran, harness, harness_process, read_history
from ..support.fake_server import FakeServer


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        ("wrong_protocol", 2, "speaks protocol 0"),
        ("silent_other_client", 0, None),
        ("other_client_with_a_wrong_token", 0, None),
        ("nan_logits", 3, "logits contain nan"),
        ("nan_in_decode", 3, "logits contain nan"),
    ],
)
def test_a_worker_s_fault(inject, tiny_model, fault, status, said):
    inject("slow", fault)
    ran = harness("accept", "--model", tiny_model, "--only", "cancellation", "--threads", 1)
    record = ran.records["cancellation"]
    assert (ran.status, record["outcome"]) == (status, "failed" if said else "passed"), ran.stderr
    if said:
        assert said in record["reason"]


def test_nan_from_a_graph(inject):
    inject("nan_outputs")
    ran = graphs.place(graphs.dense())
    assert (ran.status, "NaN" in ran.json["outputs"][0]["reason"]) == (3, True)


async def test_a_consumer_that_never_reads(inject, open_tiny):
    inject("chunk_for_each_token")
    async with open_tiny(call_timeout=2, threads=1) as engine:
        unread = await engine.submit("Hello", max_tokens=4000, ignore_eos=True)
        with pytest.raises(BadInput, match="nobody reads"):
            await (await engine.submit("Hello")).finish()
        assert (await engine.status()).running[str(unread.id)] < 100


def with_room_for(size, *arguments):
    """Run the harness with files limited to `size` bytes, which simulates a full disk."""
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
    code = f"{limit}; import runpy; runpy.run_module('edge_harness', run_name='__main__')"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # Python would keep a truncated .pyc file.
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in done.stderr
    return Ran(done.returncode, done.stdout, done.stderr)


def test_a_full_disk_under_the_history(tiny_model):
    command = ("accept", "--model", tiny_model, "--only", "startup")
    assert harness(*command).status == 0
    earlier = read_history()
    ran = with_room_for(Path("edge-history.jsonl").stat().st_size + 100, *command)

    assert (ran.status, "Cannot write the history" in ran.stdout) == (2, True)
    assert read_history() == earlier


def test_a_full_disk_under_an_export(tiny_checkpoint):
    ran = with_room_for(50_000, "accept", "--model", tiny_checkpoint, "--only", "startup")

    assert (ran.status, "free disk space" in ran.stdout) == (2, True), ran.stdout
    assert not [path for path in Path("cache/exports").iterdir() if path.is_dir()]


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_cache_that_cannot_be_written(monkeypatch, tiny_checkpoint, tiny_model, is_exported):
    Path("a-file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("EDGE_HARNESS_CACHE", str(Path("a-file/cache").absolute()))
    model = tiny_model if is_exported else tiny_checkpoint
    ran = harness("accept", "--model", model, "--only", "startup")

    assert ran.status == (0 if is_exported else 2), ran.stderr
    assert is_exported or "EDGE_HARNESS_CACHE" in ran.records["startup"]["reason"]


@pytest.mark.parametrize("is_cached", [False, True])
def test_no_network(monkeypatch, users_cache, is_cached):
    if is_cached:
        open_files(DEFAULT_MODEL).fetch()
    else:
        monkeypatch.setenv("HF_HUB_CACHE", str(Path("hub").absolute()))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        ran = harness_process("plan", "--route", "ort-cpu")

    assert ran.status == (0 if is_cached else 2)
    assert is_cached or "network" in ran.json["refusals"][0]["remedy"]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("drops_connection", "not completed"),
        ("stalls", "--call-timeout"),
        ("error_event", "engine died"),
    ],
)
def test_a_server_s_fault(fault, said):
    with FakeServer(tok_s=2000, first_token_s=0, faults={fault}) as server:
        patience = ("--call-timeout", 3 if fault == "stalls" else 60)
        ran = harness("accept", "--url", server.url, "--only", "prompts", *patience)

    assert (ran.json["verdicts"], ran.status) == ({"server": "FAIL"}, 3)
    assert ran.records["prompts"]["evidence"]["error"]["code"] == "server_failed"
    assert said in ran.records["prompts"]["reason"]


def test_one_route_s_crash_does_not_stop_the_next(inject, tiny_model):
    inject("crashes_in_load")
    Path("edge-harness.toml").write_text("routes.next.base = 'ort-cpu'")
    ran = harness("accept", "--route", "ort-cpu,next", "--model", tiny_model, "--only", "startup")

    startups = [it["outcome"] for it in ran.json["records"] if it["name"] == "startup"]
    assert (startups, ran.status) == (["failed", "passed"], 2)
