import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_harness.worker.wire.protocol import FrameReader, ProtocolError, encode

values = st.recursive(
    st.none() | st.integers() | st.text() | st.floats(allow_nan=False), st.lists, max_leaves=8
)
messages = st.dictionaries(st.text(), values, max_size=4)


def frame(body):
    return encode({})[:2] + len(body).to_bytes(4, "little") + body


@given(st.lists(messages, max_size=4), st.integers(1, 40))
def test_messages_survive_any_splitting(sent, piece):
    data, reader, received = b"".join(map(encode, sent)), FrameReader(), []
    for start in range(0, len(data), piece):
        reader.feed(data[start : start + piece])
        received += iter(reader.next_message, None)
    assert received == sent


@given(st.binary() | st.binary().map(frame))
def test_any_bytes_give_a_message_or_a_protocol_error(data):
    reader = FrameReader()
    reader.feed(data)
    try:
        message = reader.next_message()
    except ProtocolError:
        return
    assert message is None or isinstance(message, dict)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"HTTP/1.1 200", "not a frame"),
        (frame(b"")[:2] + b"\xff\xff\xff\xff", "the limit is"),
        (frame(b"[1]"), "not a JSON object"),
        (frame(b"[" * 100_000), "not JSON"),
    ],
    ids=["other protocol", "oversized", "not an object", "nested"],
)
def test_a_bad_frame_is_refused_at_once(data, message):
    reader = FrameReader()
    reader.feed(data)
    with pytest.raises(ProtocolError, match=message):
        reader.next_message()
