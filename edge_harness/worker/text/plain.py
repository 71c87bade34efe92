"""The plain runtime, which is the engine's reference: no scheduler, batching or streaming."""

from ..service import Service, queued
from ..wire.calls import Generate, Score, Scores
from .request import Logits, Slot

_TOKENS_BETWEEN_PROGRESS = 16


class PlainService(Service):
    """The base class of plain runtimes. A subclass's `load` sets `slot` and `chunk_tokens`."""

    slot: Slot
    chunk_tokens: int

    @queued
    def generate(self, call: Generate) -> list[int]:
        tokens = [int(self._prefill(call.prompt).argmax())]
        while len(tokens) < call.count:
            tokens.append(int(self._decode(tokens[-1]).argmax()))
        return tokens

    @queued
    def score(self, call: Score) -> Scores:
        """Return this model's top-1 token at each position, and the given token's logit margin."""
        choices, gaps = [], []
        for index, token in enumerate(call.tokens):
            logits = self._decode(call.tokens[index - 1]) if index else self._prefill(call.prompt)
            choices.append(int(logits.argmax()))
            gaps.append(float(logits.max()) - float(logits[token]))
        return Scores(choices, gaps)

    def _prefill(self, prompt: list[int]) -> Logits:
        self.slot.reset()
        for start in range(0, len(prompt), self.chunk_tokens):
            logits = self.slot.feed(prompt[start : start + self.chunk_tokens])
            self.report_progress()
        return logits

    def _decode(self, token: int) -> Logits:
        if self.slot.position % _TOKENS_BETWEEN_PROGRESS == 0:
            self.report_progress()
        return self.slot.feed([token])
