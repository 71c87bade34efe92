"""Each way in which servers chunk a stream, on a clock that the test sets: 0.2 s, then 50 tok/s."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_harness.backends.server.streaming.events import BrokenStream, Piece, Transcript
from edge_harness.backends.server.streaming.timing import (
    arrivals,
    decode_rate,
    token_times,
    was_buffered,
)

WORDS = [" a", " harbour", ",", " then", " the", " lighthouses", " of"]


def due(token):
    return 0.2 + token / 50


def event(**choice):
    return {"choices": [choice]}


def chunks(sizes, empty=(), key="content"):
    """Each chunk goes out when its last token is made."""
    made, sent = 0, []
    for size in sizes:
        text = "".join("" if at in empty else " word" for at in range(made, made + size))
        made += size
        sent.append((due(made - 1), event(delta={key: text})))
    return sent


def heard(sent, total, goodbye_after_s=0.0):
    transcript, end_s = Transcript(total), sent[-1][0] + goodbye_after_s
    ending = [event(delta={}, finish_reason="length"), {"usage": {"completion_tokens": total}}]
    for time_s, each in [*sent, *((end_s, each) for each in ending)]:
        transcript.feed(f"data: {json.dumps(each)}\n\n".encode(), time_s)
    transcript.end(end_s)
    return transcript, arrivals(transcript.pieces, total)


@pytest.mark.parametrize(
    "greeting",
    [
        event(delta={"role": "assistant"}),
        event(delta={"role": "assistant", "content": None}),
        event(delta={"role": "assistant", "content": ""}),
        event(text=""),
    ],
)
@pytest.mark.parametrize("size", [1, 4])
def test_an_opening_chunk_is_the_first_response_but_no_token(greeting, size):
    transcript, arrived = heard([(0.01, greeting), *chunks([1] + [size] * 10)], 1 + 10 * size)
    assert (transcript.first_response_s, arrived[0][0]) == (0.01, 0.2)
    assert decode_rate(arrived) == pytest.approx(50)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_is_tokens(key):
    _, arrived = heard(chunks([1] * 8, key=key) + chunks([1] * 16)[8:], 16)
    assert arrived == [(due(at), 1) for at in range(16)]


@pytest.mark.parametrize("goodbye_after_s", [0, 0.02, 0.08])
@pytest.mark.parametrize(
    "sent",
    [
        chunks([4] * 8),
        chunks([4] * 7 + [2, 2]),
        chunks([1] + [4] * 7 + [3]),
        chunks([1] * 32, empty=range(1, 32, 2)),
        chunks([1] * 32, empty=range(3, 32)),
        chunks([2] * 16, empty=range(0, 32, 2)),
    ],
)
def test_the_rate_is_of_tokens_not_of_chunks(sent, goodbye_after_s):
    _, arrived = heard(sent, 32, goodbye_after_s)
    times = token_times(arrived)

    assert decode_rate(arrived) == pytest.approx(50)
    assert len(times) == 32
    assert times[4:] == pytest.approx([due(at) for at in range(4, 32)])


@pytest.mark.parametrize(
    "delta",
    [
        {"tool_calls": [{"index": 0, "function": {"arguments": " word"}}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "word"}}]},
        {"function_call": {"arguments": " word"}},
        {"refusal": " word"},
    ],
)
def test_tool_calls_and_refusals_are_tokens(delta):
    sent = [(due(at), event(delta=delta)) for at in range(12)] + chunks([1] * 16)[12:]
    assert heard(sent, 16)[1] == [(due(at), 1) for at in range(16)]


@pytest.mark.parametrize(("tokens", "reason"), [(16, "length"), (5, "unknown")])
def test_done_ends_a_stream_with_bare_carriage_returns_and_no_finish_reason(tokens, reason):
    transcript = Transcript(16)
    for time_s, each in chunks([1] * tokens):
        transcript.feed(f"data: {json.dumps(each)}\r\r".encode(), time_s)
    transcript.feed(b"data: [DONE]\r\r", 9)
    transcript.end(9)
    assert arrivals(transcript.pieces, None) == [(due(at), 1) for at in range(tokens)]
    assert transcript.finish_reason == reason


def steady(tok_s=100, wait_s=0.1, size=1, tokens=128):
    return [(wait_s + at / tok_s, size) for at in range(0, tokens, size)]


def behind_a_proxy(held, per_read, read_s=0.002, only_once=False):
    """The proxy holds `held` chunks, and the client gets them `per_read` at a time."""
    made, arrived = steady(), []
    for at, (time_s, _) in enumerate(made):
        if at < held or not only_once:
            full_s = made[min(at - at % held + held, len(made)) - 1][0]
            time_s = full_s + at % held // per_read * read_s
        arrived.append((max(time_s, arrived[-1][0] if arrived else 0), 1))
    return arrived


@pytest.mark.parametrize("only_once", [False, True])
@pytest.mark.parametrize(("per_read", "read_s"), [(128, 0), (10, 0.002), (30, 0.02), (1, 0.0001)])
@pytest.mark.parametrize("held", [16, 50, 105, 127])
def test_a_proxy_that_holds_chunks_is_seen(held, per_read, read_s, only_once):
    assert was_buffered(behind_a_proxy(held, per_read, read_s, only_once))


@pytest.mark.parametrize(
    ("arrived", "buffered"),
    [
        (steady(2500, wait_s=2.5), True),
        ([(1.4, 128)], True),
        (steady(), False),
        (steady(50, wait_s=100), False),
        (steady(5000, wait_s=0.2), False),
        (steady(size=32), False),
        ([(0.5, 1)] + [(0.51 + at // 16 * 0.2, 1) for at in range(127)], False),
        (steady(400, wait_s=2, tokens=20) + steady(100, wait_s=8, tokens=108), False),
        ([(max(time_s, 0.13), 1) for time_s, _ in steady(1000)], False),
    ],
    ids=[
        *("all-in-many-reads", "all-in-one-chunk", "steady", "long-prefill", "fast", "big-chunks"),
        *("speculation", "paused-by-other-prefills", "client-starts-late"),
    ],
)
def test_a_burst_differs_from_an_honest_server(arrived, buffered):
    assert was_buffered(arrived) is buffered


def test_a_first_token_without_text_is_told_from_an_opening_chunk():
    sent = [(0.01, event(text="")), *chunks([1] * 16, empty={0, 1})]
    assert heard(sent, 16)[1] == [(due(at), 1) for at in range(16)]


def test_a_last_token_without_text_can_come_with_the_finish_reason():
    assert heard(chunks([1] * 7), 8, goodbye_after_s=0.02)[1][-1] == (pytest.approx(due(7)), 1)


def test_counts_in_the_chunks_are_taken_as_they_are():
    by_ids = [(due(0), event(text="abcd", token_ids=[1])), (due(3), event(token_ids=[2, 3, 4]))]
    by_timings = [(due(n - 1), event(text="然") | {"timings": {"predicted_n": n}}) for n in (1, 4)]
    assert heard(by_ids, 4)[1] == heard(by_timings, 4)[1] == [(due(0), 1), (due(3), 3)]


@given(st.lists(st.sampled_from(["", *WORDS]), max_size=30), st.integers(1, 90), st.booleans())
def test_no_token_is_lost_or_invented(texts, total, ends):
    pieces = [Piece(due(at), text, None) for at, text in enumerate(["x", *texts])]
    pieces += [Piece(9.0, "", None, is_last=True)] * ends
    times = token_times(arrivals(pieces, total))
    assert len(times) == total
    assert times == sorted(times)


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
@given(st.integers(1, 40))
def test_bytes_may_be_cut_anywhere(end, size):
    data = (
        ': keep-alive\r\n\r\nevent: x\r\ndata:{"choices":[{"text":"然\u2028"}]}\r\n\r\n'
        'data: {"choices":\ndata: [{"text":"后","finish_reason":"stop"}]}\n\ndata: [DONE]'
    )
    data = re.sub("\r?\n", end, data).encode()
    transcript = Transcript(2)
    for start in range(0, len(data), size):
        transcript.feed(data[start : start + size], 0)
    transcript.end(0)
    assert ([piece.text for piece in transcript.pieces], transcript.is_done) == (
        ["然\u2028", "后"],
        True,
    )


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ('data: {"error": {"message": "out of memory"}}', "out of memory"),
        ('data: {"object": "error", "message": "out of memory"}', "out of memory"),
        ('error: {"message": "out of memory"}', "out of memory"),
        ('data: {"choices": [{"finish_reason": "abort"}]}', 'finish reason "abort"'),
        ('data: {"choices": [{"text": "a"}]}\n\n', "no finish reason"),
        ("data: [DONE]", "no finish reason"),
        ('data: {"choices": [{"te', "not JSON"),
        ('data: {"choices": 3}', "not a completion"),
        ('data: {"choices": [{"text": "a"}]}\n\n' * 1100, "far past max_tokens"),
    ],
    ids=lambda it: it[:30],
)
def test_a_broken_stream_says_why(data, words):
    transcript = Transcript(2)
    with pytest.raises(BrokenStream, match=words):  # noqa: PT012
        transcript.feed(data.encode(), 0)
        transcript.end(0)
