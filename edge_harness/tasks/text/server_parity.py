"""A server's tokens, judged by the reference: by their ids, or failing that by their text."""

from dataclasses import dataclass, field

from ...backends.server.session import ServerEngine
from ...config.settings import Settings
from ...errors import Refused, Unverified, WorkerError
from ...models.model import Model
from ...models.tokenizer import Tokenizer
from ...worker.wire.calls import Scores
from .agreement import SOURCE_BOUNDS, Agreement, Bound, compare
from .case import Trial
from .prompts import Generation
from .references import read_source, source_model

_SAMPLE = "The quay's 1,250 lamps 🌊 变红"
_ANCHORS = ("\n", "0", ".", "a")
_LEAST_SHARE = 0.25


@dataclass
class ServerParity:
    compared: dict[str, str] = field(default_factory=dict)
    """For each prompt: "token ids", "text", or why it was left out."""
    generated_tokens: int = 0
    judged_tokens: int = 0

    def doubts(self) -> list[str]:
        left_out = {name: why for name, why in self.compared.items() if why not in _WAYS}
        found = [f"{name} was left out: {why}." for name, why in left_out.items()]
        if self.judged_tokens < max(1, _LEAST_SHARE * self.generated_tokens):
            found.append(
                f"Only {self.judged_tokens} of {self.generated_tokens} tokens were judged."
            )
        return found

    def __str__(self) -> str:
        counts = {way: list(self.compared.values()).count(way) for way in _WAYS}
        ways = " and ".join(f"{count} prompts by {way}" for way, count in counts.items() if count)
        return f"compared {ways}: {self.judged_tokens} of {self.generated_tokens} tokens"


_BY_IDS, _BY_TEXT = _WAYS = ("token ids", "text")


@dataclass(frozen=True)
class _Answer:
    name: str
    prompt: list[int]
    tokens: list[int]


async def judge_server(trial: Trial) -> tuple[ServerParity, Agreement | None, dict[str, str]]:
    """What was compared, how it agreed, and the versions of the judge."""
    settings = trial.route.settings
    source, bound = _read_reference(settings)
    engine, done = await trial.engine(), (await trial.generations()).done
    assert isinstance(engine, ServerEngine)
    if engine.server.family == "llamacpp" and settings.dtype == "float32":
        bound = SOURCE_BOUNDS["float16"]  # By default its KV cache is, and it does not say.
    try:
        tokenizer = Tokenizer(source.files)
        if not engine.tokenizer.is_exact or engine.tokenizer.encode(_SAMPLE) != tokenizer.encode(
            _SAMPLE
        ):
            raise Unverified(f"it has another tokenizer than {engine.tokenizer.origin}.")
    except (Refused, Unverified) as error:
        raise _no_reference(error) from None
    seen = ServerParity(generated_tokens=sum(each.usage.completion_tokens for each in done))
    answers = [it for each in done if (it := await _answer(engine, tokenizer, each, seen))]
    if not answers:
        return seen, None, {}
    longest = max(len(each.prompt) + len(each.tokens) for each in answers)
    most_judged, gaps, prompts = max(len(each.tokens) for each in answers), [], []
    try:
        async with source_model(source, settings, longest, most_judged) as judge:
            for each in answers:
                scores = await judge.score(each.prompt, each.tokens)
                if seen.compared[each.name] == _BY_TEXT:
                    judged = list(range(_unambiguous(tokenizer, each.tokens, scores)))
                else:
                    judged = _not_barred(engine, tokenizer, each.tokens, scores)
                if judged:
                    gaps.append([scores.gaps[at] for at in judged])
                    ours, theirs = (
                        [ids[at] for at in judged] for ids in (each.tokens, scores.choices)
                    )
                    prompts.append(compare(each.name, ours, theirs))
    except (Refused, WorkerError) as error:
        raise _no_reference(error) from None
    seen.judged_tokens = sum(map(len, gaps))
    agreement = Agreement.of(judge.name, gaps, prompts, bound) if gaps else None
    return seen, agreement, judge.worker.versions


def _read_reference(settings: Settings) -> tuple[Model, Bound]:
    if not settings.reference:
        raise Unverified(
            "Nothing shows which checkpoint a server runs. Give it as --reference, "
            "and the precision that it is served in as --dtype."
        )
    if (bound := SOURCE_BOUNDS.get(settings.dtype)) is None:
        raise Unverified(
            "The bound against --reference depends on the served precision. "
            f"State it with --dtype: {', '.join(SOURCE_BOUNDS)}."
        )
    try:
        return read_source(settings, None), bound
    except (Refused, Unverified) as error:
        raise _no_reference(error) from None


def _no_reference(why: object) -> Unverified:
    return Unverified(f"No reference: {why} Give the model's source checkpoint as --reference.")


async def _answer(
    engine: ServerEngine, tokenizer: Tokenizer, each: Generation, seen: ServerParity
) -> _Answer | None:
    if each.usage.prompt_tokens != len(each.prompt_ids):
        counts = f"{each.usage.prompt_tokens} prompt tokens, not {len(each.prompt_ids)}"
        seen.compared[each.name] = f"the server read {counts}"
        return None
    ids = each.token_ids or await engine.greedy_ids(each.prompt_ids, each.usage.completion_tokens)
    seen.compared[each.name] = _BY_IDS if ids else _BY_TEXT
    tokens = ids or _continuation(tokenizer, each.text.partition("\N{REPLACEMENT CHARACTER}")[0])
    return _Answer(each.name, list(each.prompt_ids), tokens) if tokens else None


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """Its ids in the middle of a text, without what a tokenizer adds at the start of one."""
    for anchor in _ANCHORS:
        start, whole = tokenizer.encode(anchor), tokenizer.encode(anchor + text)
        if whole[: len(start)] == start:
            return whole[len(start) :]
    return []


def _unambiguous(tokenizer: Tokenizer, tokens: list[int], scores: Scores) -> int:
    """How far the text tells the tokens: until the reference's choice would also spell it.

    An end-of-text token spells nothing, so it always would.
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


def _not_barred(
    engine: ServerEngine, tokenizer: Tokenizer, tokens: list[int], scores: Scores
) -> list[int]:
    """llama.cpp ignores end-of-text by barring it, so where the reference ends, they must part."""
    bars_the_end = engine.server.family == "llamacpp"
    return [
        at
        for at, (token, choice) in enumerate(zip(tokens, scores.choices, strict=True))
        if token == choice
        or not bars_the_end
        or tokenizer.decode([token, choice]) != tokenizer.decode([token])
    ]
