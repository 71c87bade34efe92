"""Prompts of an exact length that no prefix cache has seen."""

import itertools
import random
import re
from collections.abc import Callable
from pydoc_data.topics import topics

from .prompt_set import ENDLESS_TEXT

_CHARACTERS = 60_000
_FRESH_TOKENS = 2


def prose() -> str:
    """Return English text from the reference manual that comes with Python.

    Random tokens would be too hard for speculative decoding, and repeated text too easy.
    """
    paragraphs = (it for name in sorted(topics) for it in topics[name].split("\n\n"))
    sentences = (" ".join(it.split()) for it in paragraphs if re.match(r"[A-Z][a-z ]", it))
    return "\n".join(dict.fromkeys(it for it in sentences if it.endswith(".")))[:_CHARACTERS]


class FreshPrompts:
    """A source of prompts: two random tokens, then a passage that is the same in every run."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._ending = encode(f".{ENDLESS_TEXT}")[1:]
        self._text = encode(prose())[1:]  # The first token may be the model's start token.
        self._unseeded, self._seeded = random.Random(), random.Random(0)
        distinct = list(set(self._text))
        self._firsts = itertools.cycle(self._unseeded.sample(distinct, len(distinct)))

    def take(self, length: int) -> list[int]:
        first = [next(self._firsts), self._unseeded.choice(self._text)]
        return self._continued(first, self._seeded, length)

    def seeded(self, seed: str, length: int) -> list[int]:
        """Return a prompt that depends only on the seed, so that two models can both get it."""
        chooser = random.Random(seed)
        return self._continued(chooser.choices(self._text, k=4), chooser, length)

    def without_end(self, prompt: list[int]) -> list[int]:
        """Return a prompt of the same length and start, whose answer has no natural end."""
        kept = max(len(prompt) - len(self._ending), _FRESH_TOKENS)
        return prompt[:kept] + self._ending[len(self._ending) + kept - len(prompt) :]

    def _continued(self, first: list[int], chooser: random.Random, length: int) -> list[int]:
        start = chooser.randrange(len(self._text))
        passage = (self._text[(start + index) % len(self._text)] for index in range(length))
        return [*first, *passage][:length]
