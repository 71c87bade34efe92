"""The gate and the sweep, against a real vLLM and a real llama-server."""

import pytest

from edge_harness import clean_window, open_engine
from edge_harness.config.settings import DEFAULT_MODEL
from edge_harness.gate.gate import Gate
from edge_harness.machine.listeners import find_server_processes
from edge_harness.routes.table import load_config
from tests.support.commands import harness
from tests.support.signals import ask_as_another_client

GATE = {"signals": "server", "poll": 1, "confirm": 1, "window_timeout": 120}


@pytest.fixture(params=["vllm_server", "llama_server"])
def server(request):
    return request.getfixturevalue(request.param)


def bench(server, *sizes):
    gate = [f"--{name.replace('_', '-')}={value}" for name, value in GATE.items()]
    few = ("--runs", "2", "--warmup-runs", "0", "--retries", "0")
    ran = harness("bench", "--url", server.url, "--clean-window", *gate, *few, *sizes)
    assert ran.status == 0, ran.stderr
    return [record for record in ran.json["records"] if record["name"] == "sweep"]


async def disturb(server, other_client):
    """Check that the harness's requests leave a window clean, then add another client.

    Return the reasons why the second window is not clean.
    """
    async with open_engine(url=server.url) as engine:

        async def own_request():
            await (await engine.submit("Hello", max_tokens=4, ignore_eos=True)).finish()

        with clean_window(engine, **GATE):
            await own_request()
        with Gate.start(load_config({"url": server.url, **GATE}).settings) as gate:
            gate.count_as_ours(engine)
            with gate.open() as window:
                await own_request()
                # Block polling, so that only the server's counters can reveal the other client.
                with gate._sampled:
                    await other_client(engine)
                await own_request()
    return window.reasons


async def test_one_token_from_elsewhere_is_seen_in_vllms_counters(vllm_server):
    async def other_client(_):
        ask_as_another_client(vllm_server.url, 1, DEFAULT_MODEL).read()

    assert await disturb(vllm_server, other_client) == [
        "server: 1 token generated for other clients"
    ]


async def test_an_abandoned_request_is_seen_in_llama_cpps_counters(llama_server):
    async def other_client(engine):
        with ask_as_another_client(llama_server.url, 2000) as answer:
            answer.readline()
        while (await engine.activity()).requests:
            pass

    (reason,) = await disturb(llama_server, other_client)
    assert "for other clients" in reason


def test_the_servers_processes_are_found_from_its_port(server):
    assert server.pid in find_server_processes(server.url)


def test_bench_gives_vllms_speculation_metrics(vllm_server):
    (record,) = bench(vllm_server, "--prompt-tokens=128", "--gen-tokens=24", "--concurrency=2")

    assert (record["window"]["clean"], record["evidence"]["prompt_lengths"]) == (True, [128])
    assert len(record["metrics"]["decode_tok_s"]["values"]) == 4
    seen = record["evidence"]["speculative"]
    assert seen["acceptance_length"] == 1 + sum(seen["accepted_by_position"]) / seen["drafts"]
    assert 0 < seen["acceptance_rate"] <= 1
    assert record["evidence"]["preemptions"] == 0


def test_bench_sees_llama_cpps_prefix_cache(llama_server):
    sizes = ("--prompt-tokens=16", "--gen-tokens=8", "--context-tokens=96", "--concurrency=2")
    fresh, cached = bench(llama_server, *sizes)

    assert [record["window"]["clean"] for record in (fresh, cached)] == [True, True]
    assert len(fresh["metrics"]["ttft_s"]["values"]) == 4
    cache = cached["evidence"]["prefix_cache"]
    assert (cache["was_used"], cache["basis"]) == (True, "reported")
