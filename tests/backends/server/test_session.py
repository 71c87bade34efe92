import asyncio
from contextlib import asynccontextmanager

import pytest

from edge_harness import BadInput, Refused, Unverified, WorkerError, open_engine
from edge_harness.backends.server.metrics import MetricsPage
from edge_harness.sessions.activity import ActivityUnreadable

from ...support.commands import harness
from ...support.fake_server import FakeServer

CHAT = [{"role": "user", "content": "hi"}]
KEY = "sk-not-a-real-key"


@asynccontextmanager
async def served(*faults, settings=None, **traits):
    with FakeServer(**{"first_token_s": 0, "tok_s": 2000, **traits}, faults=faults) as server:
        async with open_engine(url=server.url, **settings or {}) as engine:
            yield server, engine


async def answer(engine, prompt="hi", max_tokens=8):
    return await (await engine.submit(prompt, max_tokens=max_tokens, ignore_eos=True)).finish()


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_run_needs_only_an_address(suffix):
    with FakeServer(first_token_s=0, tok_s=2000, gives_ids=True) as server:
        ran = harness("run", "--url", server.url + suffix, "--prompt", "hi", "--max-tokens", 3)

    assert (ran.status, ran.json["text"], ran.json["token_ids"]) == (0, "abc", [97, 98, 99])
    assert (ran.json["plan"]["route"], ran.json["plan"]["model"]) == ("server", "fake-model")
    assert ran.json["placement"] is None


async def test_times_are_taken_as_chunks_arrive_not_as_they_are_read():
    async with served("role_null", first_token_s=0.2, tok_s=200, chunk_tokens=4) as (_, engine):
        stream = await engine.submit(CHAT, max_tokens=16)
        await asyncio.wait([stream.task])
        ended_s = stream.usage.round_trip_s
        assert [event.text async for event in stream] == ["abcd", "efgh", "ijkl", "mnop"]

    usage = stream.usage
    assert usage.ttfr_s <= usage.ttft_s
    assert 0.2 <= usage.ttft_s <= stream.events[-1].received_s <= ended_s
    assert (usage.prompt_tokens, usage.completion_tokens, len(stream.token_times)) == (20, 16, 16)
    assert stream.token_ids is None


async def test_ids_go_as_ids_and_come_back_one_event_each():
    async with served(gives_ids=True, chunk_tokens=3) as (server, engine):
        stream = await answer(engine, engine.tokenizer.encode("hello")[:4], 5)

    assert server.requests[0]["prompt"] == stream.prompt_ids == list(b"hell")
    assert (stream.token_ids, stream.text) == (list(b"abcde"), "abcde")
    assert [event.index for event in stream.events] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("error_event", "The engine died"),
        ("no_finish_reason", "no finish reason"),
        ("drops_connection", "not completed"),
        ("stalls", "--call-timeout"),
    ],
)
async def test_a_broken_stream_is_a_failed_request_with_no_sample(fault, words):
    patience = {"call_timeout": 3 if fault == "stalls" else 60}  # It also applies to /tokenize.
    async with served(fault, settings=patience) as (_, it):
        stream = await it.submit("hi")
        with pytest.raises(WorkerError, match=words):
            await stream.finish()

    usage = stream.usage
    assert (usage.finish_reason, usage.ttft_s, usage.decode_tok_s) == ("error", None, None)
    assert (it.traffic.abandoned, it.traffic.in_flight) == (1, 0)


async def test_chunks_that_nobody_counted_give_no_rate():
    async with served("no_usage", chunk_tokens=4) as (_, engine):
        usage = (await answer(engine, max_tokens=16)).usage
    assert (usage.count_is_exact, usage.decode_tok_s) == (False, None)


async def test_128_requests_run_at_once_and_are_accounted_for():
    async with served("stalls") as (server, engine):
        streams = [await engine.submit("hi", max_tokens=9) for _ in range(128)]
        for stream in streams:
            for _ in range(5):
                await anext(stream)
        assert (await engine.metrics.read()).running == engine.traffic.in_flight == 128
        assert engine.traffic.tokens == server.generated == 5 * 128
        await engine.cancel_unfinished()
        server.faults = ()
        await answer(engine, max_tokens=7)

        ours = engine.traffic
        assert (ours.started, ours.in_flight, ours.abandoned) == (129, 0, 128)
        assert (ours.finished_tokens, ours.most_tokens) == (7, 9 * 128 + 7)
        assert streams[0].usage.finish_reason == "cancelled"
        assert [event async for event in streams[0]] == []


async def test_all_requests_are_cancelled_before_any_cancel_is_awaited():
    async with served("stalls", slots=1) as (_, engine):
        streams, cancelled = [await engine.submit("hi") for _ in range(4)], []
        for stream in streams:
            stream.task.add_done_callback(
                lambda _: cancelled.append(sum(it.epoch for it in streams))
            )
        await anext(streams[0])
        await engine.cancel_unfinished()
    assert cancelled == [4] * 4


async def test_a_closing_engine_takes_no_new_request():
    async with served("stalls") as (server, engine):
        await anext(await engine.submit("hi"))
        closing = asyncio.create_task(engine.close())
        await asyncio.sleep(0)
        assert not closing.done()
        with pytest.raises(WorkerError, match="closed"):
            await engine.submit("late")
        await closing
    assert len(server.requests) == 1


def test_a_model_name_with_control_characters_is_shown_as_text():
    name, shown = "é\x1b[2K\nserver: PASS", "é\\x1b[2K\\nserver: PASS"
    with FakeServer(first_token_s=0, tok_s=2000, model=name) as server:
        ran = harness("accept", "--url", server.url, "--only", "memory")
        again = harness("run", "--url", server.url, "--model", shown, "--prompt", "hi")

    assert (ran.records["acceptance"]["model"], again.json["plan"]["model"]) == (shown, shown)
    assert "\x1b[2K" not in ran.stderr
    assert "\nserver: PASS" not in ran.stderr
    assert [request["model"] for request in server.requests] == [name]


async def test_running_out_of_files_is_not_blamed_on_the_server():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with served() as (_, engine):
        await answer(engine)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            (outcome,) = await asyncio.gather(answer(engine), return_exceptions=True)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert isinstance(outcome, Unverified)
    assert "`ulimit -n` is 3" in str(outcome)


async def test_a_cancel_before_the_request_leaves_is_clean():
    async with served() as (_, engine):
        stream = await engine.submit("hi")
        await stream.cancel()
        assert (stream.usage.completion_tokens, engine.traffic.in_flight) == (0, 0)


@pytest.mark.parametrize(
    ("faults", "sent"),
    [
        (["no_id_prompts"], {"prompt": "one two"}),
        (["no_tokenize"], {"prompt": "one two"}),
        (["chat_only"], {"messages": [{"role": "user", "content": "one two"}]}),
        (["strict"], {"prompt": list(b"one two")}),
    ],
)
async def test_another_kind_of_server_gets_what_it_takes(faults, sent):
    async with served(*faults, owned_by="library") as (server, engine):
        usage = (await answer(engine, list(engine.tokenizer.encode("one two")))).usage
    assert sent.items() <= server.requests[0].items()
    assert (usage.completion_tokens, usage.prompt_tokens) == (8, server.prompt_tokens)


async def test_bad_requests_are_refused_before_they_are_sent():
    async with served(context=16) as (server, engine):
        for prompt, words in [("", "empty"), ([1, "a"], "must be"), ([1] * 10, "context of 16")]:
            with pytest.raises(BadInput, match=words):
                await engine.submit(prompt, max_tokens=8)
    assert server.requests == []


async def test_the_key_goes_to_the_server_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with FakeServer() as other:
        async with served(key=KEY, settings={"metrics_url": other.url}) as (server, engine):
            await answer(engine)
            await engine.metrics.read()
            server.key = "another"
            with pytest.raises(WorkerError, match="OPENAI_API_KEY") as in_request:
                await answer(engine)
            with pytest.raises(Refused, match="OPENAI_API_KEY") as at_start:
                await open_engine(url=server.url).__aenter__()

    assert (other.authorizations, set(server.authorizations)) == ([None], {f"Bearer {KEY}"})
    assert KEY not in f"{in_request.value}{at_start.value}"


async def test_a_page_that_drops_out_is_unreadable():
    with (
        FakeServer(faults={"no_metrics"}) as server,
        pytest.raises(ActivityUnreadable, match="HTTP 404"),
    ):
        await MetricsPage(server.url).read()


def test_a_server_that_cannot_be_used_is_refused():
    with FakeServer() as server:
        misnamed = harness("run", "--url", server.url, "--model", "other", "--prompt", "hi")
    gone = harness("run", "--url", server.url, "--prompt", "hi")
    mistyped = harness("run", "--url", "ftp://127.0.0.1", "--prompt", "hi")

    assert (misnamed.status, gone.status, mistyped.status) == (2, 2, 2)
    assert "only fake-model" in misnamed.stderr
    assert "nothing answers" in gone.stderr
    assert "--url must be" in mistyped.stderr
