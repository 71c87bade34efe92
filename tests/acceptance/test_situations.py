"""Parity on a server that is wrong in only one situation, and the prompts for a model's limits."""

from contextlib import asynccontextmanager

import pytest

from edge_harness.errors import Refusal, Refused
from edge_harness.tasks.text.parity import check

from ..support.fake_server import FakeServer
from ..support.models import edit_json, write_checkpoint
from .test_server_criteria import FAST, accept, alphabet  # noqa: F401 - a fixture

pytestmark = pytest.mark.usefixtures("alphabet")


@pytest.fixture
def parity(request, tiny_checkpoint):
    """Return parity's record for a server that is wrong where `is_wrong(server, position)`."""
    honest = request.getfixturevalue("alphabet").traits

    def run(is_wrong=lambda *_: False, reference=tiny_checkpoint, **traits):
        def answer(prompt, count):
            # The twelve prompts have four tokens. Other requests must last long enough to overlap.
            server.tok_s = 200 if count > 4 else 1e6
            tokens = honest["answer"](prompt, count + 1)
            return [tokens[at + is_wrong(server, len(prompt) + at)] for at in range(count)]

        with FakeServer(**FAST | honest | {"answer": answer} | traits, gives_ids=True) as server:
            options = ("--reference", reference, "--dtype", "float32", "--max-tokens", 4)
            return accept(server, "parity", *options)[0]

    return run


def wrong_situations(record):
    assert record["evidence"]["reference"]["top_choice"] == 1
    situations = record["evidence"]["situations"]
    return {name for name, seen in situations.items() if seen["reference"]["top_choice"] < 1}


@pytest.mark.parametrize(
    ("is_wrong", "situation"),
    [
        (lambda server, _: server.running > 0, "concurrent"),
        (lambda server, _: server._cancels > 0, "after_cancel"),
        (lambda _, position: position > 2400, "end_of_context"),
    ],
)
def test_a_server_that_is_wrong_in_one_situation_fails(parity, is_wrong, situation):
    record = parity(is_wrong)
    assert situation in wrong_situations(record)
    assert (record["outcome"], f"in {situation}" in record["reason"]) == ("failed", True)


LONG_ROPE = {"type": "longrope", "long_factor": [2.0] * 8, "original_max_position_embeddings": 3000}


@pytest.mark.parametrize(
    ("config", "situation"),
    [({"sliding_window": 3000}, "sliding_window"), ({"rope_scaling": LONG_ROPE}, "rope_switch")],
)
def test_a_request_crosses_each_boundary_of_the_model(parity, tmp_path, config, situation):
    source = write_checkpoint(tmp_path / "source", **config)
    record = parity(lambda _, position: position in (3000, 3001), source)
    assert (record["outcome"], wrong_situations(record)) == ("failed", {situation})

    record = parity(reference=source, context=2800)
    assert (record["outcome"], situation in record["evidence"]["situations"]) == ("passed", False)


@pytest.mark.parametrize("window", [4096, 8192])
def test_a_boundary_past_the_default_context_is_crossed(parity, tmp_path, window):
    source = write_checkpoint(tmp_path / "source", sliding_window=window)
    edit_json(source / "config.json", lambda config: config.update(max_position_embeddings=32768))
    record = parity(lambda _, position: position > window, source, context=32768)
    assert (record["outcome"], wrong_situations(record)) == ("failed", {"sliding_window"})

    record = parity(reference=source, context=window + 3)
    assert record["outcome"] == "passed"
    assert f"position {window}" in record["evidence"]["not_exercised"]["sliding_window"]


@pytest.mark.parametrize(
    ("gives_ids", "spell", "outcome", "words"),
    [
        (True, str.upper, "failed", "The text of concurrent"),
        (False, lambda _: "\ufffd", "skipped", "token prompt) was left out: it has no token ids"),
    ],
)
def test_garbled_text_in_one_situation_does_not_pass(request, gives_ids, spell, outcome, words):
    world = request.getfixturevalue("alphabet")

    def answer(prompt, count):
        server.tok_s = 200 if count > 4 else 1e6
        tokens = world.traits["answer"](prompt, count)
        return [(it, spell(text) if server.running > 1 else text) for it, text in tokens]

    with FakeServer(**FAST | world.traits | {"answer": answer}, gives_ids=gives_ids) as server:
        record = accept(server, "parity", *world.options, "--max-tokens", 4)[0]
    assert (record["outcome"], words in record["reason"]) == (outcome, True)


def test_a_server_that_does_not_report_its_context_needs_the_option(request):
    world = request.getfixturevalue("alphabet")
    with FakeServer(**FAST | world.traits, context=None) as server:
        options = ("parity", *world.options, "--max-tokens", 4)
        record = accept(server, *options)[0]
        assert (record["outcome"], "Give --max-model-len" in record["reason"]) == ("skipped", True)
        assert accept(server, *options, "--max-model-len", 256)[0]["outcome"] == "passed"


def test_a_servers_long_prompt_is_cut_to_the_limit_of_its_reference(parity, tmp_path):
    source = write_checkpoint(tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(max_position_embeddings=1024))
    record = parity(reference=source, context=1024)
    assert (record["outcome"], record["evidence"]["left_out"]) == ("passed", [])


def test_a_reference_too_small_for_the_full_context_scores_the_rest(parity, monkeypatch):
    load = check.source_model

    @asynccontextmanager
    async def load_small(source, settings, tokens, scored_tokens):
        if tokens > 3000:
            raise Refused(Refusal("budget_exceeds_device", "Too large.", "Free some memory."))
        async with load(source, settings, tokens, scored_tokens) as scorer:
            yield scorer

    monkeypatch.setattr(check, "source_model", load_small)
    record = parity()
    assert (record["outcome"], "Lower --max-model-len" in record["reason"]) == ("skipped", True)
    unscored = [
        name for name, it in record["evidence"]["situations"].items() if not it["reference"]
    ]
    assert unscored == ["end_of_context"]
