"""A server's counts, checked against its text and the prompt. Each fault has honest controls."""

import json
import re
from types import SimpleNamespace

import pytest

from edge_harness.backends.server.claims import ClaimChecker
from edge_harness.backends.server.streaming.events import BrokenStream, Transcript
from edge_harness.backends.server.tokenizer import ServerTokenizer, _WordTokenizer


def checker(is_exact=True):
    """The exact tokenizer has one token per English word, and one for any other character."""
    calls = []

    def encode(text):
        calls.append(text)
        return [0] * len(re.findall(r" ?[a-z]+|.", text))

    codec = SimpleNamespace(encode=encode) if is_exact else _WordTokenizer()
    tokenizer = ServerTokenizer(codec, "test")
    return SimpleNamespace(check=ClaimChecker(tokenizer).check, tokenizer=tokenizer, calls=calls)


def received(texts=("a",), asked=120, **usage):
    transcript = Transcript(asked)
    events = [it if isinstance(it, dict) else {"choices": [{"text": it}]} for it in texts]
    for event in [*events, {"choices": [{"text": "", "finish_reason": "length"}], "usage": usage}]:
        transcript.feed(f"data: {json.dumps(event)}\n\n".encode(), 0)
    return transcript


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize(
    ("texts", "claimed", "found"),
    [
        ([" word"] * 20, 120, "only about 20"),
        ([" word"] * 40, 120, "only about 40"),
        ([" word"] * 120, 720, "only about 120"),
        ([" word"] * 120, 150, "only about 120"),
        ([" word"] * 120, 20, "about 120 or more"),
        ([" word"] * 120, 120, None),
        ([" word" * 6] * 20, 120, None),
        ([" word" * size for size in [1, 5, 2, 4] * 10], 120, None),
        (["然后他们说好"] * 20, 120, None),
        ([" word", ""] * 60, 120, None),
        ([" word"] + [""] * 119, 120, None),
        ([" word"] * 60, 120, None),
        (list(" word" * 120), 120, None),
    ],
    ids=[
        *("six-times", "three-times", "over-max-tokens", "a-little-over-max-tokens", "a-sixth"),
        *("honest", "six-per-chunk", "speculation", "no-spaces", "empty-text", "nearly-all-empty"),
        *("empty-tokens-not-sent", "a-chunk-per-character"),
    ],
)
async def test_the_count_must_match_the_text(texts, claimed, found, is_exact):
    why = await checker(is_exact).check("hi", received(texts, completion_tokens=claimed), True)
    if found:
        assert f"counted {claimed} tokens, but its text has {found}" in why
    else:
        assert why is None


@pytest.mark.parametrize("has_ids", [True, False])
async def test_ids_prove_tokens_without_text_but_a_running_count_does_not(has_ids):
    choice = {"text": " word"} | ({"token_ids": [1] * 6} if has_ids else {})
    events = [{"choices": [choice], "timings": {"predicted_n": 6 * n}} for n in range(1, 21)]
    assert (await checker().check("hi", received(events), True) is None) is has_ids


async def test_ordinary_answers_need_no_call_to_the_tokenizer():
    it = checker()
    for texts in (["a"] * 120, [" word" * 6] * 20):
        assert await it.check([1], received(texts, completion_tokens=120), True) is None
    assert it.calls == []


@pytest.mark.parametrize(
    ("prompt", "read", "as_ids", "words"),
    [
        ([1] * 2048, 256, True, "read 256 tokens, but 2048 tokens were sent"),
        ([1] * 2100, 2048, True, "read 2048 tokens, but 2100 tokens were sent"),
        ([1] * 2300, 2048, False, "read 2048 tokens, but 2300 tokens were sent"),
        ("word " * 2048, 256, False, "read 256 tokens, but 2048 words were sent"),
        ([{"role": "user", "content": "word " * 2048}], 256, False, "but 2048 words"),
    ],
    ids=["ids", "slightly", "ids-sent-as-text", "text", "chat"],
)
async def test_a_cut_prompt_fails_every_time(prompt, read, as_ids, words):
    it = checker()
    for _ in range(2):
        with pytest.raises(BrokenStream, match=words):
            await it.check(prompt, received(prompt_tokens=read), as_ids)


@pytest.mark.parametrize(
    ("usage", "as_ids"),
    [
        ({"prompt_tokens": 2048}, True),
        ({"prompt_tokens": 2048 + 300}, False),
        ({"prompt_tokens": 2020}, False),
        ({"prompt_tokens": 2048, "prompt_tokens_details": {"cached_tokens": 1792}}, True),
        ({"prompt_tokens": 256, "prompt_tokens_details": {"cached_tokens": 1792}}, True),
        ({"prompt_tokens": 0}, True),
    ],
    ids=["whole", "template", "tokenized-again", "cached", "cached-apart", "not-counted"],
)
async def test_a_complete_prompt_passes(usage, as_ids):
    assert await checker().check([1] * 2048, received(**usage), as_ids) is None


async def test_only_a_prefix_that_the_server_has_read_can_be_left_out_of_its_count():
    it = checker()
    await it.check([1] * 1792 + [2] * 256, received(prompt_tokens=2048), True)
    assert await it.check([1] * 1792 + [3] * 256, received(prompt_tokens=256), True) is None
    with pytest.raises(BrokenStream, match="cut the prompt"):
        await it.check([1] * 900 + [4] * 1148, received(prompt_tokens=256), True)


async def test_without_a_tokenizer_only_whole_words_are_expected():
    it = checker(is_exact=False)
    prompt = it.tokenizer.encode(" call();" * 500)
    with pytest.raises(BrokenStream, match="read 256 tokens"):
        await it.check(prompt, received(prompt_tokens=256), False)
    assert await it.check(prompt, received(prompt_tokens=1000), False) is None


async def test_an_inflated_prompt_count_gives_no_speed():
    why = await checker().check([1] * 2048, received(prompt_tokens=6 * 2048), True)
    assert "12288 prompt tokens, but 2048 were sent" in why
