"""Compare the engine's tokenizer, chat template and decoded text with the reference's."""

import os
import re
from dataclasses import dataclass, field

from ....errors import Refused, Unverified, WorkerError
from ....models.model import Model
from ....models.tokenizer import TextStream, Tokenizer
from ....sessions.text import TextEngine
from ..chats import BROKEN, ChatReplies
from ..prompt_set import SHORT_CHATS
from ..prompts import Generation, has_read
from .encoding import SAMPLES, chat_encodings, end_of_text_difference, tokenizer_difference
from .references import read_source, tokenizer_in_transformers

_CONTEXT_TOKENS = 4
_TAG = re.compile(r"(<[^<>\s]+>|<[^<>\s]*\Z)")  # The last token can end inside a tag.
_OPENING = re.compile(r"(?:\s|<[^<>\s]+>)*")


@dataclass
class TextPath:
    """What the comparison of the text path found."""

    checked: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)

    def add(self, part: str, fault: str | None) -> None:
        self.checked.append(part)
        if fault:
            self.faults.append(fault)


async def check_text_path(
    engine: TextEngine, done: list[Generation], others: list[Generation], chats: ChatReplies | None
) -> tuple[TextPath, list[Generation]]:
    """Return the comparison, and the chat replies that the reference still has to score.

    `done` has the twelve prompts, and `others` the situations' requests. With `chats`
    None, the chat endpoint is not checked.
    A server's engine must be open. A worker's engine may be closed.
    """
    path = TextPath(faults=[chats.failure] if chats and chats.failure else [])
    try:
        source = read_source(engine.route.settings.reference, engine.plan.model)
    except (Refused, Unverified):
        return path, []  # The token comparison reports the missing reference.
    try:
        reference = _reference_tokenizer(engine, source)
    except Refused as refused:
        path.unverified.append(f"The reference's tokenizer cannot be read. {refused}")
        return path, []

    if reference is not engine.tokenizer:
        reference = await _check_tokenizer(path, engine, source, reference)
    if model := engine.plan.model:
        path.add(
            "end-of-text tokens",
            end_of_text_difference(model, source, reference, engine.end_of_text),
        )
    path.add("decoded text", await _decoding_difference(engine, [*done, *others], reference))
    if not engine.route.spec.backend.is_server or path.faults or chats is None:
        return path, []
    # A server that wraps every prompt in a template is reported when its tokens are compared.
    if all(has_read(each.usage, len(each.prompt_ids)) for each in done):
        await _check_text_prompts(path, engine, reference)
    return path, _check_chats(path, done, chats, reference) if reference.has_chat_template else []


def _reference_tokenizer(engine: TextEngine, source: Model) -> Tokenizer:
    """Return the source's tokenizer. For a source that has none, --tokenizer names it."""
    own, files = engine.tokenizer, source.files
    stands_in = engine.route.settings.tokenizer and not files.has("tokenizer.json")
    if isinstance(own, Tokenizer) and (stands_in or own.origin == files.name):
        return own
    return Tokenizer(files)


async def _check_tokenizer(
    path: TextPath, engine: TextEngine, source: Model, reference: Tokenizer
) -> Tokenizer:
    """Compare the tokenizers, and return the form of the reference that the engine follows."""
    fault = tokenizer_difference(engine.tokenizer, reference)
    # transformers rebuilds some tokenizers with other rules. Exporters and vLLM use that form.
    if fault and reference.names_a_class:
        try:
            reference = await tokenizer_in_transformers(source, engine.route.settings)
        except (Refused, Unverified, WorkerError) as error:
            path.unverified.append(
                f"{fault} transformers may do the same, but did not run. {error}"
            )
            return reference
        fault = tokenizer_difference(engine.tokenizer, reference)
    path.add("tokenizer", fault)
    return reference


async def _decoding_difference(
    engine: TextEngine, done: list[Generation], reference: Tokenizer
) -> str | None:
    """Describe the first answer whose text is not the reference's decoding of its ids."""
    for each in done:
        if ids := each.token_ids:
            accepted = _decodings(reference, each.prompt_ids, ids)
            if not any(_is_same_text(each.text, text) for text in accepted):
                return _describe_decoding(each.name, each.text, accepted[0])
        elif BROKEN in each.text and each.may_repeat:
            ids = await engine.greedy_ids(each.prompt_ids, each.usage.completion_tokens)
            expected = _decodings(reference, each.prompt_ids, ids or [])[0]
            # These ids come from a second request, which may have chosen another token at a tie.
            start = each.text.partition(BROKEN)[0]
            rest = expected.removeprefix(start)[:1]
            if expected.startswith(start) and not rest.isascii() and rest != BROKEN:
                return _describe_decoding(each.name, each.text, expected)
    return None


def _decodings(reference: Tokenizer, prompt: list[int], ids: list[int]) -> list[str]:
    """Return each correct text for `ids`: as the prompt's continuation, alone, or streamed."""
    # The library raises for a negative id, which only a faulty server sends.
    ids = [token for token, name in zip(ids, reference.spell(ids), strict=True) if name]
    context = list(prompt[-_CONTEXT_TOKENS:])
    continued = reference.decode(context + ids).removeprefix(reference.decode(context))
    texts = [continued, reference.decode(ids)]
    if BROKEN in continued:  # One invalid byte can make a decoder replace its valid neighbours.
        stream = TextStream(reference, context)
        texts.append("".join(stream.step(it, at == len(ids)) for at, it in enumerate(ids, 1)))
        # vLLM never sends the last tokens if they end inside a character, even their whole part.
        stream = TextStream(reference, context)
        texts.append("".join(stream.step(token, is_last=False) for token in ids))
    return texts


def _is_same_text(actual: str, expected: str) -> bool:
    """Compare two texts. Decoders write different numbers of U+FFFD for invalid bytes."""
    if BROKEN in expected:
        return actual.replace(BROKEN, "") == expected.replace(BROKEN, "")
    return actual == expected


def _describe_decoding(name: str, actual: str, expected: str) -> str:
    at = max(len(os.path.commonprefix([actual, expected])) - 10, 0)  # noqa: RUF071 - not paths
    return (
        f"The text of {name} has {actual[at : at + 40]!r}, where the reference decodes the same "
        f"tokens as {expected[at : at + 40]!r}."
    )


async def _check_text_prompts(path: TextPath, engine: TextEngine, reference: Tokenizer) -> None:
    """Send text instead of ids, because the endpoint may not encode as /tokenize does."""
    for text in SAMPLES:
        async with await engine.submit(text, max_tokens=1, ignore_eos=True) as stream:
            await stream.finish()
        read, expected = stream.usage.prompt_tokens, len(reference.encode(text))
        if not read:
            path.unverified.append("The server does not report how many tokens a text prompt has.")
            return
        if not has_read(stream.usage, expected):
            counts = f"as {read} tokens, and the reference as {expected}"
            path.add("text prompts", f"The server encodes the prompt {text!r} {counts}.")
            return
    path.add("text prompts", None)


def _check_chats(
    path: TextPath, done: list[Generation], chats: ChatReplies, reference: Tokenizer
) -> list[Generation]:
    """Check the chat endpoint's replies. Return those that differ from the reply to the ids."""
    faults, unscored = [], []
    if chats.refusal:
        faults.append(f"The reference has a chat template, but {chats.refusal}")
    by_ids = {each.name: each for each in done}
    for reply in chats.replies:
        prompts = chat_encodings(reference, SHORT_CHATS[reply.name])
        read, twin = reply.usage.prompt_tokens, by_ids.get(reply.name)
        prompt = next((ids for ids in prompts if has_read(reply.usage, len(ids))), prompts[0])
        expected = _decodings(reference, prompt, reply.token_ids or [])[0]
        if read and not has_read(reply.usage, len(prompt)):
            faults.append(
                f"The chat endpoint made {read} tokens of {reply.name}, and the reference's chat "
                f"template makes {len(prompt)}. Check the server's chat template."
            )
        elif reply.token_ids and not _is_reply(reply.text, expected):
            faults.append(_describe_decoding(f"the chat {reply.name}", reply.text, expected))
        elif twin and not (reply.token_ids or reply.text.strip() or _is_reply("", twin.text)):
            faults.append(
                f"The chat endpoint's reply to {reply.name} is empty, but the same prompt as "
                f"token ids gives {twin.text[:40]!r}."
            )
        elif not (twin and _is_same_answer(reply, twin)):
            name = f"{reply.name} at the chat endpoint"
            text = _with_opening(reply.text, twin.text) if twin else reply.text
            unscored.append(
                Generation(name, prompt, reply.token_ids, text, reply.usage, may_repeat=False)
            )
    if chats.refusal or chats.replies:
        path.add("chat endpoint", next(iter(faults), None))
    else:
        path.unverified.append("No chat fits in the context. Lower --max-tokens.")
    return unscored


def _is_same_answer(reply: Generation, twin: Generation) -> bool:
    if reply.token_ids and twin.token_ids:
        return reply.token_ids == twin.token_ids
    return bool(reply.text) and _is_reply(reply.text, twin.text)


def _with_opening(reply: str, generated: str) -> str:
    """Put back the tags and whitespace that a chat endpoint removes from the start of a reply."""
    own, opening = (match[0] if (match := _OPENING.match(it)) else "" for it in (reply, generated))
    rest = reply.removeprefix(own)
    is_readable = rest and not rest.startswith(BROKEN)  # The opening alone must not pass.
    return opening + rest if is_readable and opening.endswith(own) else reply


def _is_reply(reply: str, generated: str) -> bool:
    """Return whether `reply` is `generated`, apart from what a chat endpoint may remove.

    It may remove tags, and the whitespace beside tags and at both ends.
    """
    if BROKEN in generated:
        reply, generated = reply.replace(BROKEN, ""), generated.replace(BROKEN, "")
    rest = reply.lstrip()
    for at, part in enumerate(_TAG.split(generated)):
        is_tag = at % 2
        if not (is_tag or rest.startswith(part.strip())):
            return False
        rest = rest.removeprefix(part.strip()).lstrip()
    return not rest
