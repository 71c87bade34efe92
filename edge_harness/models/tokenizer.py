"""Encode and decode text in the controller, so that workers need no tokenizer."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, Protocol

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import BadInput
from .files import ModelFiles, unreadable

Chat = Sequence[Mapping[str, str]]
Prompt = str | Chat | Sequence[int]

PLAIN_CHAT = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}Assistant:"
)
_TRAINING_TAGS = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")
_NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_ANCHORS = ("\n", "0", ".", "a")
_CONTEXT_TOKENS = 4
_MAX_PENDING = 16
_BROKEN = "\N{REPLACEMENT CHARACTER}"


def as_source(prompt: Prompt) -> str | Chat | None:
    """Validate a prompt. Return its text or chat messages, or None if it is token ids."""
    if isinstance(prompt, Sequence) and not isinstance(prompt, bytes | bytearray):
        if not prompt:
            raise BadInput("The prompt is empty. Give at least one token.")
        if isinstance(prompt, str):
            try:
                prompt.encode()
            except UnicodeEncodeError:
                raise BadInput("The prompt is not valid Unicode. Give it in UTF-8.") from None
            return prompt
        if all(isinstance(item, int) for item in prompt):
            return None
        if len(chat := [dict(item) for item in prompt if isinstance(item, Mapping)]) == len(prompt):
            if all("role" in each and each.keys() & {"content", "tool_calls"} for each in chat):
                return chat
            raise BadInput('Each chat message needs a "role" and a "content".')
    raise BadInput("A prompt must be text, a list of chat messages or a list of token ids.")


class TextCodec(Protocol):
    origin: str
    """The model or server that the vocabulary comes from."""
    is_exact: bool
    """Whether the ids are the model's real tokens. If not, prompts are sent as text."""

    def encode(self, prompt: Prompt) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def as_prompt(self, ids: Sequence[int]) -> str:
        """Return the text that `encode` turns into these ids, with its special tokens."""


class Tokenizer:
    def __init__(self, files: ModelFiles, rules: str | None = None) -> None:
        """Read the tokenizer. `rules` is JSON that replaces everything but the vocabulary."""
        self.origin, self.is_exact = files.name, True
        if not files.has("tokenizer.json"):
            raise unreadable(f"{files.name} has no tokenizer.json.", "Set --tokenizer.")
        definition = files.text("tokenizer.json")
        try:
            if rules:
                saved, other = json.loads(definition), json.loads(rules)
                definition = json.dumps(other | {"model": saved["model"] | other["model"]})
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing more specific.
            raise unreadable(f"tokenizer.json of {files.name} is not usable ({error}).") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = files.optional_json("tokenizer_config.json")
        if "added_tokens_decoder" not in config:  # An older layout, which transformers still reads.
            config |= files.optional_json("special_tokens_map.json")
        self.names_a_class = config.get("tokenizer_class") not in _GENERIC_CLASSES
        """Whether transformers may use the rules of a model's class instead of the file's."""
        self._template = _chat_template(files, config)
        self.has_chat_template = self._template != PLAIN_CHAT
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.eos_token: str = self._special_tokens.get("eos_token") or ""
        try:
            self._add_configured_tokens(config.get("added_tokens_decoder") or {})
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            message = f"tokenizer_config.json of {files.name} has an unusable token ({error})."
            raise unreadable(message) from None

    def encode(self, prompt: Prompt) -> list[int]:
        """Return the prompt's token ids. Chat messages are rendered with the chat template."""
        source = prompt if isinstance(prompt, str) and not prompt else as_source(prompt)
        if source is None:
            ids: Sequence[Any] = prompt
            return list(ids)
        if isinstance(source, str):
            return self._encode(source, add_special_tokens=True)
        return self.encode_chat(source, datetime.now())

    def encode_chat(self, messages: Chat, now: datetime) -> list[int]:
        """Return a chat's token ids. Some templates write the date `now` into the prompt."""
        return self._encode(self._render(messages, now), add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def as_prompt(self, ids: Sequence[int]) -> str:
        ids, added = list(ids), self.encode("")  # Encoding adds the start token again.
        start = len(added) if ids[: len(added)] == added else 0
        return str(self._tokenizer.decode(ids[start:], skip_special_tokens=False))

    def spell(self, ids: Sequence[int]) -> list[str | None]:
        """Return each token's name in the vocabulary, or None for an unknown id."""
        return [self._tokenizer.id_to_token(token) if 0 <= token < 2**32 else None for token in ids]

    def added_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]

    def token_ids(self) -> set[int]:
        return set(self._tokenizer.get_vocab().values())

    def definition(self) -> str:
        """Return the tokenizer's JSON in the library's own layout, without the chat template."""
        return str(self._tokenizer.to_str())

    def _add_configured_tokens(self, by_id: dict[str, Any]) -> None:
        """Add the tokens that only tokenizer_config.json has, as transformers does."""
        known = set(self.added_tokens())
        listed = (by_id[key] for key in sorted(by_id, key=int))
        missing = [tokenizers.AddedToken(**each) for each in listed if each["content"] not in known]
        self._tokenizer.add_tokens(missing)
        known.update(token.content for token in missing)
        named = map(self._special_tokens.get, _NAMED_TOKENS)
        self._tokenizer.add_special_tokens([it for it in named if it and it not in known])

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    @cached_property
    def _compiled_template(self) -> jinja2.Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False, **how}
        )
        return sandbox.from_string(self._template)

    def _render(self, messages: Chat, now: datetime) -> str:
        try:
            text = self._compiled_template.render(
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
                raise_exception=_reject,
                strftime_now=now.strftime,
                **self._special_tokens,
            )
            text.encode()  # The tokenizer cannot take a lone surrogate.
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadInput(
                f"The chat template of {self.origin} rejects these messages "
                f"({type(error).__name__}: {str(error)!r:.300}). "
                "Change the messages, or give a --tokenizer that has another template."
            ) from None
        return text


class TextStream:
    """An incremental decoder that returns each token's text and never splits a character.

    The library's DecodeStream cannot flush its pending tokens when the stream ends.
    """

    def __init__(self, tokenizer: TextCodec, prompt: list[int]) -> None:
        self._decode = tokenizer.decode
        # A token's text depends on earlier tokens: some tokenizers drop the first leading space.
        self._context = prompt[-_CONTEXT_TOKENS:]
        self._pending: list[int] = []

    def step(self, token: int, is_last: bool) -> str:
        """Add a token and return the new text, which is empty while a character is incomplete."""
        self._pending.append(token)
        before, text = self._decode(self._context), self._decode(self._context + self._pending)
        if text.endswith(_BROKEN) and not is_last and len(self._pending) < _MAX_PENDING:
            return ""
        new = text[len(before) :] if text.startswith(before) else self._decode(self._pending)
        if new:
            self._context = self._pending
        self._pending = []
        return new


def encode_continuation(tokenizer: TextCodec, text: str) -> list[int]:
    """Tokenize `text` as a continuation, without the tokens that are added at a text's start."""
    for anchor in _ANCHORS:
        start, joined = tokenizer.encode(anchor), tokenizer.encode(anchor + text)
        if joined[: len(start)] == start:
            return joined[len(start) :]
    return []


def _chat_template(files: ModelFiles, config: dict[str, Any]) -> str:
    template = config.get("chat_template")
    if files.has("chat_template.jinja"):
        template = files.text("chat_template.jinja")
    elif isinstance(template, list):
        named = {each.get("name"): each.get("template") for each in template if type(each) is dict}
        template = named.get("default")
    if not isinstance(template, str):
        return PLAIN_CHAT
    # These tags only mark the assistant's tokens for training.
    return _TRAINING_TAGS.sub(
        lambda tag: f"{{%{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}%}}", template
    )


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
