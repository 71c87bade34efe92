"""Generate across LongRoPE's switch from short to long rotary factors.

A sequence longer than `original_max_position_embeddings` uses the long factors at every position.
So the keys that were cached before the switch are wrong after it.
"""

from .request import Logits, Slot


class LongRopeSlot:
    """A slot that computes its KV cache again when the sequence grows past `switch` tokens."""

    def __init__(self, slot: Slot, switch: int) -> None:
        self._slot, self._switch = slot, switch
        self.reset()

    def reset(self) -> None:
        self._slot.reset()
        self.position = 0
        self._early_tokens: list[int] = []
        self._is_interrupted = False

    def feed(self, tokens: list[int]) -> Logits:
        start, self.position = self.position, self.position + len(tokens)
        if self.position <= self._switch:
            self._early_tokens += tokens
        elif start <= self._switch:
            # This must be one step, because the model chooses the factors from a step's end.
            tokens = self._early_tokens + tokens
            self._slot.reset()
            if self._is_interrupted:  # The reset has cleared the interrupt.
                self._slot.interrupt()
        return self._slot.feed(tokens)

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._slot.interrupt()


def across_switch(slot: Slot, switch: int | None) -> Slot:
    """Return `slot`, wrapped if the model has a LongRoPE switch."""
    return LongRopeSlot(slot, switch) if switch else slot


def split_at_switch(prompt_tokens: int, new_tokens: int, switch: int | None) -> list[int]:
    """Return the counts of new tokens before and after the switch. A count of 0 is left out."""
    before = min(max(switch + 1 - prompt_tokens, 0), new_tokens) if switch else 0
    return [count for count in (before, new_tokens - before) if count]
