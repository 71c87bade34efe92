"""Find the generated tokens that a reference can score, from their ids or else their text."""

from dataclasses import dataclass, field
from enum import StrEnum

from ....models.tokenizer import TextCodec, encode_continuation
from ....sessions.text import TextEngine
from ....worker.wire.calls import Scores
from ..prompts import Generation, has_read

_MIN_SCORED_SHARE = 0.25


class Basis(StrEnum):
    IDS = "token ids"
    TEXT = "text"


@dataclass
class Coverage:
    """How much of the generated text the reference could score."""

    compared: dict[str, Basis | str] = field(default_factory=dict)
    """For each prompt, what was compared, or why the prompt was left out."""
    generated_tokens: int = 0
    judged_tokens: int = 0

    def omissions(self) -> list[str]:
        left_out = {name: why for name, why in self.compared.items() if not isinstance(why, Basis)}
        return [f"{name} was left out: {why}." for name, why in left_out.items()]

    def unverified_reasons(self) -> list[str]:
        found = self.omissions()
        if self.judged_tokens < max(1, _MIN_SCORED_SHARE * self.generated_tokens):
            found.append(
                f"Only {self.judged_tokens} of {self.generated_tokens} tokens were scored."
            )
        return found

    def __str__(self) -> str:
        counts = {way: list(self.compared.values()).count(way) for way in Basis}
        ways = " and ".join(f"{count} prompts by {way}" for way, count in counts.items() if count)
        return f"compared {ways}: {self.judged_tokens} of {self.generated_tokens} tokens"


@dataclass(frozen=True)
class Answer:
    name: str
    prompt: list[int]
    tokens: list[int]
    basis: Basis


async def recover_answers(
    engine: TextEngine, tokenizer: TextCodec, done: list[Generation]
) -> tuple[list[Answer], Coverage]:
    """Return each generation as token ids. Text that arrived without ids is tokenized again.

    A backend that gives ids only without streaming runs a request again, if that may be repeated.
    """
    answers = []
    coverage = Coverage(generated_tokens=sum(each.usage.completion_tokens for each in done))
    for each in done:
        prompt, usage = list(each.prompt_ids), each.usage
        if not has_read(usage, len(prompt)):
            counts = f"{usage.prompt_tokens} prompt tokens, not {len(prompt)}"
            coverage.compared[each.name] = f"the backend read {counts}"
            continue
        if not (ids := each.token_ids) and each.may_repeat:
            ids = await engine.greedy_ids(prompt, usage.completion_tokens)
        basis = Basis.IDS if ids else Basis.TEXT
        text = each.text.partition("\N{REPLACEMENT CHARACTER}")[0]
        if tokens := ids or encode_continuation(tokenizer, text):
            answers.append(Answer(each.name, prompt, tokens, basis))
            coverage.compared.setdefault(each.name, basis)  # Requests can share a name.
        else:
            coverage.compared[each.name] = "it has no token ids and no readable text"
    return answers, coverage


def comparable_positions(
    answer: Answer, scores: Scores, tokenizer: TextCodec, bans_end_of_text: bool
) -> list[int]:
    """Return the positions at which a difference from the reference would be a real fault."""
    if answer.basis is Basis.TEXT:
        return list(range(_count_unambiguous(tokenizer, answer.tokens, scores)))
    # A backend that bans the end-of-text token must differ where the reference chooses that token.
    return [
        at
        for at, (token, choice) in enumerate(zip(answer.tokens, scores.choices, strict=True))
        if token == choice
        or not bans_end_of_text
        or tokenizer.decode([token, choice]) != tokenizer.decode([token])
    ]


def _count_unambiguous(tokenizer: TextCodec, tokens: list[int], scores: Scores) -> int:
    """Count the tokens up to the first position where the text fits two tokenizations.

    There the reference's choice could give the same text, so a difference proves nothing.
    An end-of-text token has no text, so it always fits.
    """
    for at, (token, choice) in enumerate(zip(tokens, scores.choices, strict=True)):
        if token != choice:
            before = tokens[max(at - 4, 0) : at]
            spelled = tokenizer.decode([*before, choice]).rstrip("\N{REPLACEMENT CHARACTER}")
            is_partial = spelled != tokenizer.decode([*before, choice])
            written = tokenizer.decode([*before, *tokens[at:]])
            if written.startswith(spelled) and not (is_partial and written.isascii()):
                return at
    return len(tokens)
