import asyncio

import pytest

from edge_harness import open_engine
from edge_harness.backends.server.signal import ServerSignal
from edge_harness.machine.osfiles import Unreadable

from ...support.commands import eventually
from ...support.fake_server import FakeServer
from ...support.signals import ask_as_another_client
from .test_metrics import vllm_page

FAMILIES = ("vllm", "llamacpp", "sglang", "lemonade")


@pytest.fixture
def server(request):
    family = getattr(request, "param", "vllm")
    with FakeServer(family=family, tok_s=500, first_token_s=0, ranks=4) as fake:
        yield fake


@pytest.fixture
def watch(server):
    def start(engine=None):
        signal = ServerSignal(server.url)
        if engine:
            signal.count_as_ours(engine)
        return signal

    return start


@pytest.mark.parametrize(
    ("page", "complaints"),
    [
        (vllm_page(), []),
        (vllm_page(running=2, waiting=3), ["2 running, 3 waiting"]),
        (vllm_page(generated=348, drafts=8), ["316 tokens generated for other clients"]),
        (vllm_page(running=3) + vllm_page(engine=1, generated=0), ["3 running, 0 waiting"]),
        (vllm_page().replace("} 0.0\n", "} 0 1758801600000\n"), []),
        (
            vllm_page(generated=31),
            ["counters decreased (generated), as after a server restart"],
        ),
    ],
    ids=["idle", "busy", "arrived-and-went", "two-engines", "timestamp", "restart"],
)
def test_what_a_page_means_after_an_idle_one(server, watch, page, complaints):
    server.page = vllm_page()
    signal = watch()
    server.page = page
    assert signal.sample() == complaints


@pytest.mark.parametrize("page", [vllm_page(running="nan"), "<html>", None])
def test_a_page_that_stops_making_sense_has_dropped_out(server, watch, page):
    signal = watch()
    server.page, server.faults = page, set() if page else {"no_metrics"}
    with pytest.raises(Unreadable):
        signal.sample()


@pytest.mark.parametrize("server", FAMILIES, indirect=True)
@pytest.mark.parametrize("other_client", [False, True])
async def test_our_requests_are_subtracted_and_one_token_among_them_is_not(
    server, watch, other_client
):
    async with open_engine(url=server.url) as engine:
        signal, complaints = watch(engine), []
        streams = [await engine.submit([1, 2, 3], max_tokens=40) for _ in range(3)]
        await anext(streams[0])
        complaints += await asyncio.to_thread(signal.sample)
        if other_client:
            ask_as_another_client(server.url, 1).read()
        await asyncio.gather(*(stream.finish() for stream in streams))
        complaints += signal.sample()

        assert complaints == ["1 token generated for other clients"] * other_client
        assert signal.sample() == []


async def test_another_client_is_seen_while_the_harness_has_a_request(server, watch):
    async with open_engine(url=server.url) as engine:
        signal = watch(engine)
        await anext(await engine.submit([1], max_tokens=4000))
        with ask_as_another_client(server.url, 4000):
            assert eventually(lambda: server.running == 2, 10)
            assert signal.sample() == ["2 running, 0 waiting, of which the harness sent 1"]


@pytest.mark.parametrize("server", ["llamacpp"], indirect=True)
@pytest.mark.parametrize("beside_ours", [False, True])
async def test_an_abandoned_request_to_llama_cpp_is_seen(server, watch, beside_ours):
    async with open_engine(url=server.url) as engine:
        signal = watch(engine)
        with ask_as_another_client(server.url, 4000) as answer:
            answer.readline()
        if beside_ours:
            await (await engine.submit([1], max_tokens=4)).finish()
        assert eventually(lambda: not server.running, 10)
        assert signal.sample() == ["11 prompt tokens processed for other clients"]


async def test_a_cancelled_request_does_not_hide_later_clients(server, watch):
    async with open_engine(url=server.url) as engine:
        signal = watch(engine)
        async with await engine.submit([1], max_tokens=4000) as stream:
            await anext(stream)
        assert eventually(lambda: not server.running, 10)
        assert signal.sample() == []
        ask_as_another_client(server.url, 1).read()
        assert signal.sample() == ["1 token generated for other clients"]


@pytest.mark.parametrize("missed", [5, 8])
async def test_a_counter_that_misses_our_tokens_cannot_vouch_for_the_window(server, watch, missed):
    async with open_engine(url=server.url) as engine:
        signal = watch(engine)
        await (await engine.submit([1], max_tokens=8)).finish()
        server.generated -= missed
        assert f"misses {missed} tokens of the harness" in signal.sample()[0]


async def test_sglangs_counter_must_appear_once_our_request_has_ended(server, watch):
    server.page = "sglang:num_running_reqs 0\nsglang:num_queue_reqs 0\n"
    async with open_engine(url=server.url) as engine:
        signal = watch(engine)
        assert signal.sample() == []
        await (await engine.submit([1], max_tokens=8)).finish()
        assert "misses 8 tokens of the harness" in signal.sample()[0]
