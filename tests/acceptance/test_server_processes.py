"""Cancellation and memory of a server on this host, observed in its processes."""

import socket

import pytest

from edge_harness.backends.server.session import ServerEngine
from edge_harness.sessions.text import ClaimedMemory

from ..support.commands import harness
from ..support.fake_server import FakeServer
from ..support.server_process import proxy_process, server_process

# A token takes 20 ms, of which a CPU server computes for 6 ms.
ON_A_GPU = {"first_token_s": 0, "tok_s": 50, "owned_by": "someone"}
ON_THE_CPU = ON_A_GPU | {"token_cpu_s": 0.006}
MIB = 1 << 20


def accept(url, criterion, *options):
    return harness("accept", "--url", url, "--only", criterion, *options).records[criterion]


@pytest.mark.parametrize("slots", [1, 2])
def test_cpu_time_shows_a_stop(slots):
    with server_process(**ON_THE_CPU, slots=slots, faults=["no_metrics"]) as url:
        record = accept(url, "cancellation")
    assert record["outcome"] == "passed", record["reason"]
    evidence = record["evidence"]
    assert evidence["from_cpu_time"]
    assert evidence["delivered_tokens"] <= evidence["generated_tokens"] < 1000


@pytest.mark.parametrize(
    ("traits", "outcome", "reason"),
    [
        (ON_THE_CPU, "failed", "still held its slot"),
        (ON_THE_CPU | {"slots": 1, "context": 450}, "failed", "still held its slot"),
        (ON_A_GPU, "skipped", "its CPU time cannot show a stop"),
    ],
    ids=["in a batch", "ahead of the queue", "on a GPU"],
)
def test_a_server_that_goes_on_after_the_hang_up_never_passes(traits, outcome, reason):
    with server_process(**traits, faults=["no_metrics", "keeps_generating"]) as url:
        record = accept(url, "cancellation", "--cancel-timeout", 0.5)
    assert (record["outcome"], reason in record["reason"]) == (outcome, True), record["reason"]


def test_work_is_not_blamed_on_the_cancel_while_another_client_is_connected():
    with (
        server_process(**ON_THE_CPU, faults=["no_metrics", "keeps_generating"]) as url,
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))),
    ):
        record = accept(url, "cancellation", "--cancel-timeout", 0.5)
    assert (record["outcome"], "Another client" in record["reason"]) == ("skipped", True)


def test_an_answer_that_ends_by_itself_is_not_taken_for_a_stop():
    faults = ["no_metrics", "keeps_generating"]
    with server_process(**ON_THE_CPU, longest_answer=200, faults=faults) as url:
        record = accept(url, "cancellation", "--cancel-timeout", 30)
    assert record["outcome"] == "skipped"
    assert "also ends this answer after 200 tokens" in record["reason"]


@pytest.mark.parametrize("criterion", ["cancellation", "memory"])
def test_a_proxy_is_not_taken_for_the_server(criterion):
    traits = ON_A_GPU | {"tok_s": 20, "faults": ["no_metrics", "keeps_generating"]}
    with FakeServer(**traits) as server, proxy_process(server.port) as url:
        record = accept(url, criterion, "--memory-limit", "1MiB")
    assert record["outcome"] == "skipped"
    assert f"connected to 127.0.0.1:{server.port}, so it may be a proxy" in record["reason"]


def test_memory_is_measured_with_the_context_full():
    traits = {"first_token_s": 0, "tok_s": 1e6, "context": 1024, "cache_bytes": MIB // 4}
    with server_process(**traits) as url:
        short = accept(url, "memory", "--max-model-len", 64, "--memory-limit", "200MiB")
        full = accept(url, "memory", "--memory-limit", "200MiB")
        unlimited = accept(url, "memory")

    assert [it["outcome"] for it in (short, full, unlimited)] == ["passed", "failed", "passed"]
    assert "raise --memory-limit" in full["reason"]
    growth = unlimited["evidence"]["peak_bytes"] - short["evidence"]["peak_bytes"]
    assert growth == pytest.approx((1024 - 64) * MIB / 4, rel=0.1)
    assert unlimited["evidence"]["context_tokens"] == 1022


def test_memory_on_a_gpu_that_the_os_does_not_show_is_unverified(monkeypatch):
    monkeypatch.setattr(ServerEngine, "claimed_memory", ClaimedMemory(100 * MIB, 100 * MIB))
    with server_process(first_token_s=0, tok_s=1e6) as url:
        record = accept(url, "memory")
    assert (record["outcome"], "not the GPU's own" in record["reason"]) == ("skipped", True)
