"""Parse the bytes of a server's event stream into pieces of text. This module does no I/O."""

from typing import Any, NamedTuple

import msgspec

from ....sessions.stream import UNKNOWN_FINISH
from ..http import MAX_BYTES, as_json, quoted


class BrokenStream(Exception):
    """The server reported an error, or sent data that is not a completion."""


class RejectedRequest(BrokenStream):
    """The server does not support such a request."""


class Piece(NamedTuple):
    """One chunk of the stream that may contain tokens."""

    time_s: float
    text: str
    tokens: int | None
    """The number of tokens, or None if the chunk does not give it."""
    ids: list[int] | None = None
    is_last: bool = False


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None
    """Part of a JSON text. A few servers send the parsed object instead."""

    def __str__(self) -> str:
        return f"{self.name or ''}{self.arguments or ''}"


class _ToolCall(msgspec.Struct, gc=False):
    function: _Function | None = None


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None


class _Logprob(msgspec.Struct, gc=False):
    id: int | None = None


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_Logprob] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Cached(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None


class _Timings(msgspec.Struct, gc=False):
    """llama.cpp's running counts."""

    predicted_n: int | None = None
    prompt_n: int | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode
_NOT_FINISHED = ("error", "abort")
_CR = ord("\r")


class Transcript:
    """Everything that a server has sent for one request."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.pieces: list[Piece] = []
        self.first_response_s: float | None = None
        self.finish_reason: str | None = None
        self.is_done = False
        self.usage = _Usage()
        self.evaluated_prompt_tokens: int | None = None
        self.live_tokens = 0
        """The number of tokens that have certainly arrived."""
        self._max_pieces = 4 * max_tokens + 1024
        self._partial_line = b""
        self._partial_event = b""
        self._ended_in_cr = False

    def feed(self, data: bytes, time_s: float) -> None:
        """Parse bytes that arrived at `time_s`. Raise BrokenStream if they are invalid."""
        if self._ended_in_cr or _CR in data:  # A line can end in LF, CR or CRLF.
            rest = data.removeprefix(b"\n") if self._ended_in_cr else data
            self._ended_in_cr = data.endswith(b"\r")
            data = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            self._take_line(line, time_s)
        if len(self._partial_line) + len(self._partial_event) > MAX_BYTES:
            raise BrokenStream(f"the server sent an event of over {MAX_BYTES >> 20} MiB")
        if len(self.pieces) > self._max_pieces:
            raise BrokenStream("the server continued far past max_tokens")

    def end(self, time_s: float) -> None:
        self.feed(b"\n\n", time_s)
        if self.finish_reason is None:
            if not (self.is_done and self.pieces):
                raise BrokenStream("the stream ended with no finish reason")
            is_full = (self.usage.completion_tokens or self.live_tokens) >= self.max_tokens
            self.finish_reason = "length" if is_full else UNKNOWN_FINISH

    def _take_line(self, line: bytes, time_s: float) -> None:
        if line.startswith(b"data:"):
            self._take(line[5:], time_s)
        elif self._partial_event and not line.strip():
            raise BrokenStream(f"an event is not JSON: {quote_event(self._partial_event)}")
        elif line.startswith(b"error:"):  # The error format of older llama.cpp builds.
            raise BrokenStream(quote_event(line[6:]))

    def _take(self, data: bytes, time_s: float) -> None:
        if self._partial_event:
            data, self._partial_event = self._partial_event + b"\n" + data, b""
        try:
            chunk = _decode(data)
        except (msgspec.ValidationError, UnicodeError, RecursionError):
            if data.strip() != b"[DONE]":
                raise BrokenStream(f"an event is not a completion: {quote_event(data)}") from None
            self.is_done = True
            return
        except msgspec.DecodeError:  # An event's data may take several lines.
            self._partial_event = data.strip()
            return
        if chunk.error or chunk.object == "error":
            raise BrokenStream(quote_event(data))
        if self.first_response_s is None:
            self.first_response_s = time_s
        so_far = None
        if chunk.timings:
            so_far, self.evaluated_prompt_tokens = chunk.timings.predicted_n, chunk.timings.prompt_n
        if usage := chunk.usage:  # Some servers send zeros when they have not counted.
            usage.prompt_tokens = _positive(usage.prompt_tokens) or self.usage.prompt_tokens
            usage.completion_tokens = _positive(usage.completion_tokens)
            self.usage = usage
        if chunk.choices and self.finish_reason is None:
            self._take_choice(chunk.choices[0], so_far, time_s)

    def _take_choice(self, choice: _Choice, so_far: int | None, time_s: float) -> None:
        text, ids, delta = choice.text, choice.token_ids, choice.delta
        if finish := choice.finish_reason or None:
            if finish in _NOT_FINISHED:
                raise BrokenStream(f'the server stopped with the finish reason "{finish}"')
            self.finish_reason = quoted(finish)
        if delta:
            text = (delta.reasoning or delta.reasoning_content or "") + (delta.content or "")
            if delta.tool_calls or delta.function_call or delta.refusal:
                calls = [delta.function_call, *(call.function for call in delta.tool_calls or ())]
                text += "".join(str(part) for part in [delta.refusal, *calls] if part)
            if not (text or ids) and (delta.role or delta.content is None) and not self.pieces:
                return
        tokens = None if ids is None else len(ids)
        if so_far is not None and (not self.pieces or self.pieces[-1].tokens is not None):
            tokens = max(so_far - self.live_tokens, 0)
        if ids is None and choice.logprobs and choice.logprobs.content:
            ids = [each.id for each in choice.logprobs.content if each.id is not None]
        if text or tokens != 0:
            self.live_tokens += bool(text) if tokens is None else tokens
            if self.live_tokens > self._max_pieces:
                raise BrokenStream("the server continued far past max_tokens")
            self.pieces.append(Piece(time_s, text or "", tokens, ids, finish is not None))


def _positive(count: int | None) -> int | None:
    return count if count and count > 0 else None


def quote_event(data: bytes) -> str:
    return quoted(as_json(data)) or quoted(data.decode(errors="replace"))
