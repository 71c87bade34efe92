"""Encode and decode text in the controller, so that workers need no tokenizer."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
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


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        self.origin, self.is_exact = files.name, True
        if not files.has("tokenizer.json"):
            raise unreadable(f"{files.name} has no tokenizer.json.", "Set --tokenizer.")
        definition = files.text("tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing more specific.
            raise unreadable(f"tokenizer.json of {files.name} is not usable ({error}).") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = files.optional_json("tokenizer_config.json")
        self._template = _chat_template(files, config)
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def encode(self, prompt: Prompt) -> list[int]:
        """Return the prompt's token ids. Chat messages are rendered with the chat template."""
        source = prompt if isinstance(prompt, str) and not prompt else as_source(prompt)
        if source is None:
            ids: Sequence[Any] = prompt
            return list(ids)
        if isinstance(source, str):
            return self._encode(source, add_special_tokens=True)
        return self._encode(self._render(source), add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _render(self, messages: object) -> str:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False, **how}
        )
        try:
            return sandbox.from_string(self._template).render(
                messages=messages,
                add_generation_prompt=True,
                raise_exception=_reject,
                strftime_now=datetime.now().strftime,
                **self._special_tokens,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadInput(f"The model's chat template rejects these messages: {error}") from None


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
