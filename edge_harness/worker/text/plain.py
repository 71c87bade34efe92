"""The plain runtime, which is the engine's reference: no scheduler, batching or streaming."""

from collections.abc import Callable, Iterable, Iterator

from ..service import Service, queued
from ..wire.calls import Generate, Score, Scores
from .request import Logits, Slot

_TOKENS_BETWEEN_PROGRESS = 16


def follow(
    slot: Slot,
    prompt: list[int],
    tokens: Iterable[int],
    chunk_tokens: int,
    report_progress: Callable[[], None],
) -> Iterator[Logits]:
    """Prefill the prompt and decode `tokens`. Yield the logits after the prompt and each token."""
    slot.reset()
    for start in range(0, len(prompt), chunk_tokens):
        logits = slot.feed(prompt[start : start + chunk_tokens])
        report_progress()
    yield logits
    for token in tokens:
        if slot.position % _TOKENS_BETWEEN_PROGRESS == 0:
            report_progress()
        yield slot.feed([token])


class PlainService(Service):
    """The base class of plain runtimes. A subclass's `load` sets `slot` and `chunk_tokens`."""

    slot: Slot
    chunk_tokens: int

    @queued
    def generate(self, call: Generate) -> list[int]:
        tokens: list[int] = []
        steps = self._follow(call.prompt, tokens)  # Each step reads the token appended before it.
        while len(tokens) < call.count:
            tokens.append(int(next(steps).argmax()))
        return tokens

    @queued
    def score(self, call: Score) -> Scores:
        """Return this model's top-1 token at each position, and the given token's logit margin."""
        choices, gaps = [], []
        steps = self._follow(call.prompt, call.tokens[:-1])
        for token, logits in zip(call.tokens, steps, strict=False):
            choices.append(int(logits.argmax()))
            gaps.append(float(logits.max()) - float(logits[token]))
        return Scores(choices, gaps)

    def _follow(self, prompt: list[int], tokens: list[int]) -> Iterator[Logits]:
        return follow(self.slot, prompt, tokens, self.chunk_tokens, self.report_progress)
