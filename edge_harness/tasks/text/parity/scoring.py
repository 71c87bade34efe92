"""Score generated tokens with a reference model."""

from dataclasses import dataclass

from ....models.tokenizer import TextCodec
from ....sessions.scorer import Scorer
from .agreement import Agreement, Bound, compare
from .answers import Answer, comparable_positions


@dataclass(frozen=True)
class Scoring:
    """A loaded reference, with what is needed to compare one engine's tokens with it."""

    scorer: Scorer
    tokenizer: TextCodec
    bans_end_of_text: bool

    async def agreement(self, answers: list[Answer], bound: Bound) -> Agreement | None:
        """Return the agreement over all answers, or None if no token could be compared."""
        gaps, prompts = [], []
        for each in answers:
            scores = await self.scorer.score(each.prompt, each.tokens)
            if kept := comparable_positions(each, scores, self.tokenizer, self.bans_end_of_text):
                gaps.append([scores.gaps[at] for at in kept])
                sides = ([ids[at] for at in kept] for ids in (each.tokens, scores.choices))
                prompts.append(compare(each.name, *sides))
        return Agreement.of(self.scorer.name, gaps, prompts, bound) if gaps else None
