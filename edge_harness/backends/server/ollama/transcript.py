"""Parse Ollama's stream, which has one JSON object on each line. This module does no I/O."""

from typing import Any

import msgspec

from ..http import quoted
from ..streaming.events import BrokenStream, Piece, Transcript, quote_event

_REPEAT_LIMIT = 30  # Ollama ends a stream without a last line after this many equal tokens.


class _OllamaMessage(msgspec.Struct, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: Any = None


class _OllamaLine(msgspec.Struct, gc=False):
    response: str = ""
    thinking: str = ""
    message: _OllamaMessage | None = None
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    error: Any = None

    @property
    def text(self) -> str:
        if message := self.message:
            return f"{message.thinking}{message.content}{message.tool_calls or ''}"
        return self.thinking + self.response


_decode = msgspec.json.Decoder(_OllamaLine).decode


class OllamaTranscript(Transcript):
    def end(self, time_s: float) -> None:
        self.feed(b"\n", time_s)
        last = [piece.text.strip() for piece in self.pieces[-_REPEAT_LIMIT:]]
        if not self.is_done and len(last) == _REPEAT_LIMIT and len(set(last)) == 1:
            self.finish_reason, self.usage.completion_tokens = "stop", len(self.pieces)
        super().end(time_s)

    def _take_line(self, line: bytes, time_s: float) -> None:
        if self.is_done or not line.strip():
            return
        try:
            event = _decode(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise BrokenStream(f"a line is not a completion: {quote_event(line)}") from None
        if event.error:
            raise BrokenStream(quote_event(line))
        if self.first_response_s is None:
            self.first_response_s = time_s
        text = event.text
        self.live_tokens += bool(text)
        self.pieces.append(Piece(time_s, text, None, is_last=event.done))
        if event.done:
            self.is_done, self.finish_reason = True, quoted(event.done_reason) or None
            self.usage.prompt_tokens = event.prompt_eval_count
            if event.eval_count and event.eval_count > 0:  # It includes the end-of-text token.
                self.usage.completion_tokens = event.eval_count - (event.done_reason == "stop")
