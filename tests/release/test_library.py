"""What `edge_harness` exports, with the members that the docs list."""

import time

import numpy as np
import pytest

import edge_harness
from edge_harness import (
    BadInput,
    DirtyWindow,
    GraphSession,
    HarnessError,
    NoWindow,
    Placement,
    Refused,
    TextEngine,
    TokenEvent,
    TokenStream,
    Unverified,
    Usage,
    Window,
    WorkerError,
    clean_window,
    open_engine,
    open_graph,
)

from ..support.fake_server import FakeServer
from ..support.graphs import dense
from .runs import FAST

CHAT = [{"role": "user", "content": "Hello"}]
GATE = {"signals": "server", "poll": 0.02, "confirm": 1}


def assert_all_on_the_cpu(placement):
    assert isinstance(placement, Placement)
    assert (placement.fraction, placement.node_fraction, placement.compute_fraction) == (1, 1, 1)
    assert (placement.basis, placement.emulated, placement.reason) == ("compute", False, None)
    assert list(placement.cpu_ops) == []


def test_exports():
    assert set(edge_harness.__all__) >= {
        *("open_engine", "TextEngine", "TokenStream", "TokenEvent", "Usage", "Placement"),
        *("open_graph", "GraphSession", "clean_window", "Window", "HarnessError", "BadInput"),
        *("Refused", "WorkerError", "Unverified", "NoWindow", "DirtyWindow"),
    }


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        (HarnessError, "harness_error"),
        (BadInput, "bad_input"),
        (WorkerError, "worker_failed"),
        (Unverified, "unverified"),
        (NoWindow, "no_window"),
        (DirtyWindow, "dirty_window"),
    ],
)
def test_errors(kind, code):
    error = kind("why")
    assert (isinstance(error, HarnessError), error.code, str(error)) == (True, code, "why")


async def test_a_stream_with_its_events_and_usage(tiny_model):
    async with open_engine(route="ort-cpu", model=tiny_model, max_model_len=512) as engine:
        stream = await engine.submit(
            prompt="Hello", max_tokens=8, temperature=0, seed=None, ignore_eos=True
        )
        events = [event async for event in stream]

    assert isinstance(engine, TextEngine)
    assert_all_on_the_cpu(engine.placement)
    assert isinstance(stream, TokenStream)
    assert list(stream.events) == events
    assert stream.token_ids == [event.token_id for event in events]
    assert stream.text == "".join(event.text for event in events)
    for index, event in enumerate(events):
        assert isinstance(event, TokenEvent)
        assert (event.index, event.epoch) == (index, 0)
        assert min(event.time_s, event.received_s) > 0

    usage = stream.usage
    assert isinstance(usage, Usage)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.finish_reason) == (5, 8, "length")
    assert min(usage.ttft_s, usage.decode_tok_s, usage.device_s, usage.round_trip_s) > 0
    assert min(usage.queued_s, usage.transport_s) >= 0


async def test_prompts_sampling_cancelling_and_closing(tiny_model):
    async def generate(prompt, **sampling):
        stream = await engine.submit(prompt, max_tokens=8, ignore_eos=True, **sampling)
        return (await stream.finish()).token_ids

    async with open_engine(route="ort-cpu", model=tiny_model) as engine:
        assert len(await generate(CHAT)) == len(await generate([1, 2, 3])) == 8
        sampled = [await generate("Hello", temperature=5, seed=seed) for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]

        cancelled = await engine.submit("Hello", max_tokens=4000, ignore_eos=True)
        await cancelled.cancel()
        async with await engine.submit("Hello", max_tokens=4000, ignore_eos=True) as left:
            await anext(aiter(left))
        assert cancelled.usage.finish_reason == left.usage.finish_reason == "cancelled"

        with pytest.raises(BadInput):
            await engine.submit("Hello", max_tokens=5000)
        await engine.close()
        with pytest.raises(HarnessError):
            await generate("Hello")


@pytest.mark.parametrize("keyword", ["temperature", "seed", "zzzz"])
async def test_open_engine_refuses_what_is_not_its_setting(tiny_model, keyword):
    with pytest.raises(BadInput):
        async with open_engine(route="ort-cpu", model=tiny_model, **{keyword: 1}):
            pass


async def test_a_refusal(tiny_model):
    with pytest.raises(Refused) as raised:
        async with open_engine(route="ort-cpu", model=tiny_model, memory_limit="1MiB"):
            pass

    [refusal] = raised.value.refusals
    assert isinstance(raised.value, HarnessError)
    assert raised.value.code == refusal.code == "budget_exceeds_device"
    assert all((refusal.message, refusal.remedy, refusal.device))


async def test_a_servers_engine():
    with FakeServer(**FAST, gives_ids=True) as server:
        async with open_engine(url=server.url) as engine:
            with clean_window(engine, **GATE) as window:
                stream = await engine.submit(CHAT, max_tokens=4, ignore_eos=True, with_ids=True)
                await stream.finish()
            load, traffic = await engine.metrics.read(), engine.traffic

            server.faults = {"error_event"}
            with pytest.raises(WorkerError):
                await (await engine.submit("Hello")).finish()

    usage = stream.usage
    assert (stream.text, stream.token_ids) == ("abcd", [97, 98, 99, 100])
    assert len(stream.token_times) == usage.completion_tokens == 4
    assert 0 < usage.ttfr_s <= usage.ttft_s
    assert (usage.cached_tokens, usage.finish_reason) == (None, "length")
    assert (traffic.started, traffic.tokens) == (1, 4)
    assert (load.generated >= 4, load.waiting) == (True, 0)
    assert (window.clean, window.watched) == (True, ["server"])


async def test_a_graph():
    ones, out = {"t0": np.ones((2, 16), np.float32)}, {"t4": np.zeros((2, 16), np.float32)}
    async with open_graph(path=dense(batch="batch"), inputs=ones, route="ort-cpu") as graph:
        first, negated = graph.run(), graph.run({"t0": -ones["t0"]})
        graph.run(inputs=ones, out=out)

        assert isinstance(graph, GraphSession)
        assert_all_on_the_cpu(graph.placement)
        assert 0 < graph.times.device_s <= graph.times.round_trip_s
    assert first["t4"].any()
    np.testing.assert_array_equal(out["t4"], first["t4"])
    np.testing.assert_allclose(negated["t4"], -first["t4"], atol=1e-5)


async def test_a_graph_that_no_device_takes():
    with pytest.raises(Refused):
        async with open_graph(dense(), route="ort-cpu", mask="cpu"):
            pass


def test_a_clean_window():
    with FakeServer() as server, clean_window(metrics_url=server.url, **GATE) as window:
        time.sleep(0.05)

    assert isinstance(window, Window)
    assert (window.clean, window.entry_only, window.watched) == (True, False, ["server"])
    assert (window.poll_s, window.confirm) == (0.02, 1)
    assert not any((window.reasons, window.dirty_samples, window.tolerated))
    assert all((window.opened_at, window.samples, window.duration_s))
    assert window.waited_s >= 0
    assert "server" not in window.unwatched


def test_a_dirty_window_and_then_none():
    with FakeServer() as server:
        gate = GATE | {"metrics_url": server.url}
        with pytest.raises(DirtyWindow), clean_window(**gate) as window:
            server.running = 1
        with pytest.raises(NoWindow), clean_window(**gate, window_timeout=0.1):
            pass

    assert (window.clean, len(window.reasons)) == (False, 1)
