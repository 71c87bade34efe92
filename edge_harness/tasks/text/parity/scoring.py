"""Score generated tokens with a reference model."""

from dataclasses import dataclass, field

from ....models.tokenizer import TextCodec
from ....sessions.scorer import Scorer
from ....worker.wire.calls import Scores
from .agreement import Agreement, Bound, compare
from .answers import Answer, comparable_positions


@dataclass(frozen=True)
class Scoring:
    """A loaded reference, with what is needed to compare one engine's tokens with it."""

    scorer: Scorer
    tokenizer: TextCodec
    bans_end_of_text: bool
    _known: dict[tuple[int, tuple[int, ...]], Scores] = field(default_factory=dict)

    async def share_pass(self, answers: list[Answer], last: Answer) -> None:
        """Score `last` and the longest of `answers` in one pass, if `last` continues it."""
        first = max(answers, key=lambda each: len(each.prompt))
        if last.prompt[: len(start := first.prompt + first.tokens)] != start:
            return
        positions = [len(it.prompt) + at for it in (first, last) for at in range(len(it.tokens))]
        scores = await self.scorer.score_some(last.prompt + last.tokens, positions)
        for each, part in (first, slice(len(first.tokens))), (last, slice(len(first.tokens), None)):
            self._known[_key(each)] = Scores(scores.choices[part], scores.gaps[part])

    async def agreement(self, answers: list[Answer], bound: Bound) -> Agreement | None:
        """Return the agreement over all answers, or None if no token could be compared."""
        gaps, prompts = [], []
        for each in answers:
            if (key := _key(each)) not in self._known:
                self._known[key] = await self.scorer.score(each.prompt, each.tokens)
            scores = self._known[key]
            if kept := comparable_positions(each, scores, self.tokenizer, self.bans_end_of_text):
                gaps.append([scores.gaps[at] for at in kept])
                sides = ([ids[at] for at in kept] for ids in (each.tokens, scores.choices))
                prompts.append(compare(each.name, *sides))
        return Agreement.of(self.scorer.name, gaps, prompts, bound) if gaps else None


def _key(answer: Answer) -> tuple[int, tuple[int, ...]]:
    return len(answer.prompt), (*answer.prompt, *answer.tokens)
