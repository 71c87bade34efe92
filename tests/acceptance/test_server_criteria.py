"""The criteria on `server`, run as users run them, each with its negative controls."""

import asyncio
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from edge_harness import Unverified, open_engine
from edge_harness.backends.server.http import ServerError
from edge_harness.backends.server.session import ServerEngine
from edge_harness.models.files import Folder
from edge_harness.models.tokenizer import Tokenizer
from edge_harness.tasks.text.cancellation import cancel_midway
from edge_harness.tasks.text.parity import references
from edge_harness.worker.wire.calls import Scores

from ..support.commands import eventually, harness
from ..support.fake_server import FakeServer

FAST = {"first_token_s": 0, "tok_s": 1e6, "chunk_tokens": 8}
PACED = {"first_token_s": 0, "tok_s": 200, "context": 400}


def accept(server, criterion, *options):
    ran = harness("accept", "--url", server.url, "--only", criterion, *options)
    return ran.records[criterion], ran.json["verdicts"]["server"], ran.status


@pytest.mark.parametrize(
    ("faults", "outcome", "reason"),
    [
        ([], "passed", None),
        (["no_tokenize", "role_null"], "passed", None),
        (["no_chat_template"], "passed", None),
        (["stops_at_eos"], "failed", "Fewer than 128 tokens"),
        (["stops_at_eos", "no_usage"], "failed", "Fewer than 128 tokens"),
        (["error_event"], "failed", "The engine died"),
        (["no_finish_reason"], "failed", "no finish reason"),
        (["no_usage"], "skipped", "count is missing"),
        (["zero_usage"], "skipped", "sent no token count"),
        (["sends_a_sixth"], "skipped", "counted 128 tokens, but its text has only about 21"),
        (["bare_cr", "only_done"], "passed", None),
        (["only_done", "stops_at_eos"], "failed", "Fewer than 128 tokens"),
    ],
)
def test_prompts(faults, outcome, reason):
    with FakeServer(**FAST | {"context": 16384}, faults=faults) as server:
        record, _, status = accept(server, "prompts")

    assert (record["outcome"], status) == (outcome, 0 if outcome == "passed" else 3)
    assert reason is None or reason in record["reason"]


@pytest.mark.parametrize(
    ("traits", "outcome", "reason"),
    [
        ({"family": "llamacpp", "slots": 1}, "passed", None),
        ({"family": "sglang", "ranks": 2}, "passed", None),
        ({"family": "lemonade"}, "passed", None),
        (
            {"faults": ["keeps_generating", "hides_abandoned"], "family": "sglang"},
            "failed",
            "kept generating",
        ),
        ({"faults": ["keeps_generating"]}, "failed", "still held its slot"),
        ({"faults": ["keeps_the_slot"]}, "failed", "still held its slot"),
        ({"faults": ["cancels_all"]}, "failed", "harmed another request: it got "),
        (
            {"faults": ["keeps_generating", "hides_abandoned"], "family": "llamacpp"},
            "failed",
            "kept generating",
        ),
        ({"faults": ["no_metrics"]}, "skipped", "--metrics"),
        ({"faults": ["frozen_gauges"]}, "skipped", "did not show our requests"),
        ({"page": "go_goroutines 8\n"}, "skipped", "vllm:num_requests_running"),
    ],
    ids=str,
)
def test_cancellation(traits, outcome, reason):
    patience = 0.4 if reason in ("still held its slot", "did not show our requests") else 30
    with FakeServer(**PACED | traits) as server:
        record, verdict, _ = accept(server, "cancellation", "--cancel-timeout", patience)

    assert (record["outcome"], verdict) == (
        outcome,
        "FAIL" if outcome == "failed" else "INCOMPLETE",
    )
    assert reason is None or reason in record["reason"]


def test_a_cut_prompt_fails_and_both_lengths_are_named():
    with FakeServer(**FAST | {"context": 16384}, longest_prompt=256) as server:
        record, verdict, _ = accept(server, "prompts")
    sent = len(server.requests[-1]["prompt"])
    assert verdict == "FAIL"
    assert f"read 256 tokens, but {sent} tokens were sent" in record["reason"]


def test_a_count_that_the_streamed_ids_contradict_proves_nothing():
    with FakeServer(**FAST | {"context": 16384}, gives_ids=True, faults=["overcounts"]) as server:
        record, _, _ = accept(server, "prompts")
    assert (record["outcome"], "inconsistent" in record["reason"]) == ("skipped", True)
    assert {each["decode_tok_s"] for each in record["evidence"]["requests"]} == {None}


@pytest.mark.parametrize("limit", [{"context": 200}, {"longest_answer": 200}], ids=str)
def test_a_request_that_runs_to_its_end_within_the_timeout_did_not_stop(limit):
    with FakeServer(**PACED | limit, faults=["keeps_generating"]) as server:
        record, _, _ = accept(server, "cancellation")
    assert record["outcome"] == "failed"
    assert "kept generating" in record["reason"]


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_strangers_request_leaves_cancellation_unverified(tokens):
    async def intrude():
        async with open_engine(url=server.url) as stranger:
            assert await asyncio.to_thread(eventually, lambda: server.running, 30)
            stream = await stranger.submit("mine", max_tokens=tokens)
            while not (stream.has_ended or judged.is_set()):
                await asyncio.sleep(0.01)

    with FakeServer(**PACED) as server:
        judged, thread = threading.Event(), threading.Thread(target=lambda: asyncio.run(intrude()))
        thread.start()
        record, verdict, _ = accept(server, "cancellation")
        judged.set()
        thread.join()
    assert (record["outcome"], verdict) == ("skipped", "INCOMPLETE")
    assert "Another client" in record["reason"]


async def test_a_server_that_never_falls_idle_gets_no_request():
    with FakeServer(running=1) as server:
        async with open_engine(url=server.url, cancel_timeout=0.01) as engine:
            with pytest.raises(Unverified, match="was busy"):
                await cancel_midway(engine, after_events=8)
    assert server.requests == []


@pytest.fixture
def alphabet(monkeypatch, tiny_checkpoint):
    """A reference that recites the alphabet. Real ones judge real servers in integration/."""
    tokenizer = Tokenizer(Folder(tiny_checkpoint))
    letters = tokenizer.encode("abcdefghijklmnopqrstuvwxyz")
    world = SimpleNamespace(ends_at=None, wrong_at=None)

    def answer(_, count):
        ids = [letters[(at + (at == world.wrong_at)) % 26] for at in range(count)]
        return [(token, tokenizer.decode([token])) for token in ids]

    async def call(request):
        tokens = getattr(request, "tokens", ())
        choices = [256 if at == world.ends_at else letters[at % 26] for at in range(len(tokens))]
        return Scores(choices, [float(a != b) for a, b in zip(tokens, choices, strict=True)])

    @asynccontextmanager
    async def worker(*_):
        yield SimpleNamespace(call=call, versions={}), ""

    monkeypatch.setattr(references, "checkpoint_worker", worker)
    monkeypatch.setattr(references, "resolve_helper", lambda *_: None)
    world.traits = {"answer": answer, "faults": ["no_tokenize"]}
    world.options = ("--reference", tiny_checkpoint, "--dtype", "float32")
    return world


@pytest.mark.parametrize(
    ("traits", "change", "outcome", "words"),
    [
        ({"gives_ids": True}, {}, "passed", "12 prompts by token ids: 192 of 192"),
        ({"gives_ids": True}, {"wrong_at": 5}, "failed", "Out of bounds"),
        ({"gives_ids": True}, {"ends_at": 5}, "failed", "Out of bounds"),
        ({}, {}, "passed", "12 prompts by text: 192 of 192"),
        ({}, {"wrong_at": 5}, "failed", "Out of bounds"),
        ({}, {"ends_at": 8}, "passed", "by text: 96 of 192"),
        ({}, {"ends_at": 1}, "skipped", "Only 12 of 192"),
    ],
    ids=str,
)
def test_parity_says_what_it_compared(alphabet, traits, change, outcome, words):
    vars(alphabet).update(change)
    with FakeServer(**FAST | alphabet.traits | traits) as server:
        record, _, _ = accept(server, "parity", *alphabet.options, "--max-tokens", 16)
    assert record["outcome"] == outcome
    assert words in f"{record['evidence']['summary']} {record['reason']}"


@pytest.mark.parametrize(("family", "largest_gap"), [("vllm", 0.01), ("llamacpp", 0.5)])
def test_only_llama_cpp_s_float32_gets_the_bound_of_its_cache(alphabet, family, largest_gap):
    with FakeServer(**FAST | alphabet.traits, family=family) as server:
        record, _, _ = accept(server, "parity", *alphabet.options, "--max-tokens", 4)
    assert record["evidence"]["reference"]["bound"]["largest_gap"] == largest_gap


def test_a_server_that_fails_during_parity_is_not_blamed_on_the_reference(alphabet, monkeypatch):
    async def fail(*_):
        raise ServerError("/completion failed")

    monkeypatch.setattr(ServerEngine, "greedy_ids", fail)
    with FakeServer(**FAST | alphabet.traits) as server:
        record, _, _ = accept(server, "parity", *alphabet.options, "--max-tokens", 4)
    assert record["outcome"] == "failed"
    assert "/completion failed" in record["reason"]


def test_parity_needs_the_reference_and_the_precision(tiny_checkpoint):
    reference = ("--reference", tiny_checkpoint)
    with FakeServer(**FAST, faults=["no_tokenize"]) as server:
        for options, words in [
            ((), "Give it as --reference"),
            (reference, "State the precision with --dtype"),
        ]:
            record, _, _ = accept(server, "parity", *options, "--max-tokens", 1)
            assert record["outcome"] == "skipped"
            assert words in record["reason"]


def test_a_good_server_passes_without_the_criteria_that_do_not_apply(alphabet, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-not-a-real-key")

    def answer(prompt, count):
        server.tok_s = 400 if count > 128 or server.running else 1e6
        return alphabet.traits["answer"](prompt, count)

    with FakeServer(
        **FAST | alphabet.traits | {"answer": answer}, key=key, gives_ids=True
    ) as server:
        ran = harness("accept", "--url", server.url, *alphabet.options)

    assert (ran.json["verdicts"], ran.status) == ({"server": "PASS"}, 0)
    skipped = {name: it["reason"] for name, it in ran.records.items() if it["outcome"] == "skipped"}
    assert skipped == dict.fromkeys(("startup", "placement", "memory"), "not applicable")
    closing = ran.records["acceptance"]
    assert closing["model"] == "fake-model"
    assert closing["environment"]["versions"]["runtime"] == {"vllm": "1.2.3"}
    assert key not in ran.stdout + ran.stderr


def test_a_criterion_that_does_not_apply_proves_nothing():
    with FakeServer() as server:
        assert accept(server, "memory")[1:] == ("INCOMPLETE", 3)


def test_without_an_address_the_route_is_not_run():
    ran = harness("accept", "--route", "server")
    assert (ran.json["verdicts"], ran.status) == ({"server": "NOT RUN"}, 2)
    assert "--url" in ran.records["acceptance"]["reason"]
