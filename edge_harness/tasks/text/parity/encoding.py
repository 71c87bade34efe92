"""Find the first text or chat that a tokenizer encodes differently from the reference's."""

import itertools
from collections.abc import Iterator
from datetime import datetime, timedelta

from ....errors import BadInput
from ....models.model import Model
from ....models.tokenizer import Chat, TextCodec, Tokenizer
from ..prompt_set import RAW_TEXTS, SHORT_CHATS

SAMPLES = (
    "The quay's 1,250 lamps 🌊 变红",
    " I'LL PAY €20.26 at the Café on 2031-07-04...\n\nOK?!",
    "if (x):\n\treturn  y_1234567\n",
)
# llama.cpp has no Unicode normaliser, so only tokenizer files are compared on these texts.
_UNUSUAL_TEXTS = ("e\u0301 \ufb01 \uff21\uff11 \u00bd \u1112\u1161", " a\u00a0b\u200d \r\n  \x07 ")
_SYSTEM_CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hi\n"}]
_SERVER_ADDED_TOKENS = 8
_IDS_PER_TEXT = 64


def tokenizer_difference(own: TextCodec, reference: Tokenizer) -> str | None:
    """Describe the first difference between two tokenizers, or return None if none is seen."""
    texts = [*SAMPLES, *RAW_TEXTS.values(), *reference.added_tokens()[:_SERVER_ADDED_TOKENS]]
    chats = list(SHORT_CHATS.values())
    differences = [_text_differences(own, reference, texts)]
    if isinstance(own, Tokenizer):
        chats.append(_SYSTEM_CHAT)
        differences.append(_file_differences(own, reference))
    if reference.has_chat_template:
        differences.append(_chat_differences(own, reference, chats))
    return next(itertools.chain(*differences), None)


def chat_encodings(reference: Tokenizer, chat: Chat) -> list[list[int]]:
    """Return the chat's ids for today, and for the dates of a server in another time zone."""
    now = datetime.now()
    return [reference.encode_chat(chat, now + timedelta(days)) for days in (0, -1, 1)]


def end_of_text_difference(
    model: Model, source: Model, reference: Tokenizer, added: set[int] | None = None
) -> str | None:
    """Describe how the tokens that end an answer differ from the source model's.

    `added` has the tokens at which the runtime stops, whatever the model's files say.
    """
    own, needed = set(model.end_of_text()), set(source.end_of_text())
    # onnxruntime-genai's builder also adds the tokenizer's end-of-turn token.
    extra = set(reference.spell(list(own - needed))) - {reference.eos_token}
    if needed <= own | (added or set()) and not extra:
        return None
    return (
        f"{model.files.name} ends an answer at the tokens {sorted(own)}, and the reference at "
        f"{sorted(needed)}. Correct eos_token_id in the model's config."
    )


def _text_differences(own: TextCodec, reference: Tokenizer, texts: list[str]) -> Iterator[str]:
    for text in filter(None, texts):
        if (actual := list(own.encode(text))) != (expected := reference.encode(text)):
            yield _describe(f"the text {text!r:.200}", own, actual, reference, expected)


def _chat_differences(own: TextCodec, reference: Tokenizer, chats: list[Chat]) -> Iterator[str]:
    for chat in chats:
        try:
            expected = chat_encodings(reference, chat)
        except BadInput:  # Some templates reject a system message.
            continue
        try:
            if (actual := list(own.encode(chat))) not in expected:
                what = f"the chat {chat!r:.200} with its chat template"
                yield _describe(what, own, actual, reference, expected[0])
        except BadInput as error:
            yield f"The reference accepts the chat {chat!r:.200}. {error}"


def _file_differences(own: Tokenizer, reference: Tokenizer) -> Iterator[str]:
    """Compare how the whole vocabulary is decoded and encoded. The files' bytes may differ."""
    if own.definition() == reference.definition():
        return
    added = [f"a {token} b{token}" for token in (*reference.added_tokens(), *own.added_tokens())]
    yield from _text_differences(own, reference, [*_UNUSUAL_TEXTS, *added])
    every_id = sorted(own.token_ids() | reference.token_ids())
    for start in range(0, len(every_id), _IDS_PER_TEXT):
        ids = every_id[start : start + _IDS_PER_TEXT]
        text = reference.decode(ids)
        if own.decode(ids) != text or own.spell(ids) != reference.spell(ids):
            ids = next(([it] for it in ids if _shown(own, [it]) != _shown(reference, [it])), ids)
            yield (
                f"The tokenizer of {own.origin} decodes {ids} as {_shown(own, ids)}, and the "
                f"reference's as {_shown(reference, ids)}."
            )
        if own.encode(text) != reference.encode(text):
            yield from _text_differences(own, reference, [*map(reference.decode, zip(ids)), text])


def _shown(tokenizer: Tokenizer, ids: list[int]) -> str:
    return f"{tokenizer.decode(ids)!r:.200} ({tokenizer.spell(ids)!r:.200})"


def _describe(
    what: str, own: TextCodec, actual: list[int], reference: Tokenizer, expected: list[int]
) -> str:
    pairs = itertools.zip_longest(actual, expected)
    at = next(at for at, (one, other) in enumerate(pairs) if one != other)
    got, wanted = (
        f"{ids[at : at + 6]} {reference.spell(ids[at : at + 6])}" for ids in (actual, expected)
    )
    return (
        f"The tokenizer of {own.origin} encodes {what} differently from the reference's. "
        f"From token {at}, it gives {got} instead of {wanted}."
    )
