"""Ollama's native API and its faults. integration/test_ollama.py runs the real one."""

import pytest

from edge_harness import WorkerError, open_engine
from edge_harness.models.files import Folder
from edge_harness.models.tokenizer import Tokenizer
from edge_harness.tasks.text.prompt_set import ENDLESS_TEXT, SHORT_CHATS

from ...support.commands import harness
from ...support.fake_ollama import FakeOllama
from ...support.fake_server import FakeServer


def prompts(server, *options):
    return harness("accept", "--url", server.url, "--only", "prompts", *options).records["prompts"]


def ends_all_but_counting(prompt):
    return None if prompt.endswith(("11,", "64,")) else 20


@pytest.mark.parametrize(
    ("traits", "outcome", "words"),
    [
        ({}, "passed", "12 prompts, at least 128 tokens each"),
        ({"ends_after": ends_all_but_counting}, "passed", "11 answers ended at end-of-text"),
        ({"ends_after": lambda _: 20}, "skipped", "ended every answer before 128 tokens"),
        ({"ends_after": lambda _: 0}, "failed", "Fewer than 128 tokens"),
        ({"longest_answer": 100}, "failed", "Fewer than 128 tokens"),
        ({"longest_prompt": 256}, "failed", "the server cut the prompt: it read 256"),
        ({"context": 2400}, "failed", "Ollama cut the prompt: 2400 prompt tokens"),
        ({"last_line": ""}, "failed", "no finish reason"),
        ({"last_line": '{"error": "runner died"}'}, "failed", "runner died"),
        ({"last_line": "<html>"}, "failed", "not a completion: <html>"),
    ],
)
def test_prompts(traits, outcome, words):
    with FakeOllama(**traits) as server:
        record = prompts(server)
    assert record["outcome"] == outcome
    assert words in f"{record['evidence'].get('summary')} {record['reason']}"


def test_any_server_without_ignore_eos_gets_its_answers_continued():
    class EndsItsFirstAnswer(FakeServer):
        async def _complete(self, request, body):
            self.faults = [] if self.requests else ["stops_at_eos"]
            return await super()._complete(request, body)

    traits = {"first_token_s": 0, "tok_s": 1e6, "chunk_tokens": 4, "context": 16384}
    with EndsItsFirstAnswer(**traits, owned_by="someone") as server:
        record = prompts(server)
    assert record["outcome"] == "passed"
    first, second = record["evidence"]["requests"][:2]
    assert (first["completion_tokens"], second["completion_tokens"]) == (20, 108)
    assert bytes(server.requests[1]["prompt"]).decode().endswith(first["text"] + ENDLESS_TEXT)


@pytest.mark.parametrize(("reported", "dtype"), [("Q8_0", "q8_0"), ("F16", "float16")])
def test_the_record_has_what_ollama_reports(reported, dtype):
    with FakeOllama(quantisation=reported, gpu_bytes=400) as server:
        options = ("--model", "small", "--dtype", "int4", "--only", "prompts", "--max-tokens", 1)
        closing = harness("accept", "--url", server.url, *options).records["acceptance"]
    assert (closing["model"], closing["params"]["dtype"]) == ("small:latest", dtype)
    assert closing["environment"]["versions"]["runtime"] == {"ollama": "0.24.0"}
    assert closing["evidence"]["device"].endswith("which reports 40% of the model on a GPU")


def test_a_model_that_ollama_lacks_is_not_run():
    with FakeOllama() as server:
        ran = harness("accept", "--url", server.url, "--model", "large")
    assert (ran.json["verdicts"], ran.status) == ({"server": "NOT RUN"}, 2)
    assert "model 'large' not found" in ran.records["acceptance"]["reason"]


async def test_the_load_timeout_limits_the_loading_of_the_model():
    with FakeOllama(load_s=1) as server, pytest.raises(WorkerError, match="/api/generate failed"):
        async with open_engine(url=server.url, load_timeout=0.05):
            pass


async def test_token_ids_are_sent_as_raw_text_with_their_special_tokens(tiny_checkpoint):
    tokenizer = Tokenizer(Folder(tiny_checkpoint))
    ids = tokenizer.encode(f"Hi{tokenizer.eos_token}there")
    with FakeOllama() as server:
        async with open_engine(url=server.url, tokenizer=str(tiny_checkpoint)) as engine:
            for prompt in (ids, SHORT_CHATS["short-chat"]):
                await (await engine.submit(prompt, max_tokens=1)).finish()
    raw, chat = server.requests
    assert (raw["prompt"], raw["raw"]) == (f"Hi{tokenizer.eos_token}there", True)
    assert chat["messages"] == SHORT_CHATS["short-chat"]
    assert (raw["truncate"], raw["options"]["repeat_penalty"]) == (False, 1)


async def test_only_a_long_repetition_explains_a_missing_last_line():
    with FakeOllama(letters="0", last_line="") as server:
        async with open_engine(url=server.url) as engine:
            usage = (await (await engine.submit("Zeros", max_tokens=31)).finish()).usage
            assert (usage.finish_reason, usage.completion_tokens) == ("stop", 31)
            with pytest.raises(WorkerError, match="no finish reason"):
                await (await engine.submit("Zeros", max_tokens=20)).finish()


@pytest.mark.parametrize(
    ("traits", "outcome"),
    [
        ({"ends_after": ends_all_but_counting}, "passed"),
        ({"ends_after": lambda _: 3}, "skipped"),
        ({"longest_answer": 3}, "failed"),
    ],
)
def test_only_whole_answers_are_benchmarked(traits, outcome, monkeypatch):
    # This server answers at once, which on a busy host would look like a buffering proxy.
    monkeypatch.setattr("edge_harness.backends.server.streaming.stream.was_buffered", lambda _: 0)
    cell = ("--prompt-tokens=64", "--gen-tokens=24", "--concurrency=1", "--benchmarks=sweep")
    with FakeOllama(**traits) as server:
        record = harness("bench", "--url", server.url, *cell, "--runs=2").records["sweep"]
    assert (record["outcome"], "ttft_s" in record["metrics"]) == (outcome, outcome == "passed")
