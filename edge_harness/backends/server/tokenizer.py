"""A tokenizer for a served model, whose files need not be on this host."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jinja2

from ...config.address import under
from ...config.settings import Settings
from ...errors import BadInput, HarnessError
from ...models.model import open_files
from ...models.tokenizer import PLAIN_CHAT, Chat, Prompt, Tokenizer, as_source
from .discovery import Server
from .http import ServerError, ask, quoted

_WORD = re.compile(r"\s*\w+|\s*\S|\s+")


class _NoChatTemplate(ServerError):
    """The served model is a base model."""


class Encoded(list[int]):
    """Ids that remember their text or chat, for a server that takes no ids."""

    source: str | Chat


class ServerTokenizer:
    def __init__(self, codec: "Tokenizer | _RemoteTokenizer | _Words", origin: str) -> None:
        self._codec, self.origin = codec, origin
        self.is_exact = not isinstance(codec, _Words)
        """False if words stand in for tokens. Prompts then go as text."""

    @classmethod
    def find(cls, server: Server, settings: Settings) -> "ServerTokenizer":
        if settings.tokenizer:
            return cls(_from_files(settings.tokenizer), settings.tokenizer)
        with suppress(HarnessError):
            remote = _RemoteTokenizer(server, settings.call_timeout)
            if remote.encode("Hello"):
                return cls(remote, "the server")
        local = server.model if os.path.isdir(server.model) else None
        for name in filter(None, [settings.reference, local]):
            with suppress(HarnessError):
                return cls(_from_files(name), name)
        return cls(_Words(), "words")

    def encode(self, prompt: Prompt) -> list[int]:
        """With the server's own tokenizer, this blocks for a request: not while timing others."""
        source = as_source(prompt)
        if source is None:
            return [token for token in prompt if isinstance(token, int)]
        try:
            ids = Encoded(self._codec.encode(source))
        except _NoChatTemplate:
            return self.encode(jinja2.Template(PLAIN_CHAT).render(messages=source))  # A base model.
        ids.source = source
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._codec.decode(ids)


def _from_files(name: str) -> Tokenizer:
    return Tokenizer(open_files(name, needs_weights=False))


class _RemoteTokenizer:
    """The `/tokenize` of vLLM and SGLang, or llama.cpp's."""

    def __init__(self, server: Server, patience_s: float) -> None:
        self._server, self._patience_s = server, patience_s
        self._is_llama = server.family == "llamacpp"

    def encode(self, prompt: str | Chat) -> list[int]:
        is_text = isinstance(prompt, str)
        if not self._is_llama:
            key = "prompt" if is_text else "messages"
            ids = self._ask("tokenize", {key: prompt}, list, "tokens")
        else:
            if not is_text:
                prompt = self._ask("apply-template", {"messages": prompt}, str, "prompt")
            # It strips a template's own start token, and adds one here.
            ids = self._ask("tokenize", {"content": prompt, "add_special": True}, list, "tokens")
        if not all(type(token) is int for token in ids):
            raise ServerError("The server's /tokenize gave no ids. Name a --tokenizer.")
        return list(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._ask("detokenize", {"tokens": list(ids)}, str, "prompt", "content", "text"))

    def _ask(self, path: str, body: dict[str, Any], kind: type, *keys: str) -> Any:
        url = under(self._server.root, path)
        try:
            status, answer = ask(url, self._patience_s, {"model": self._server.model, **body})
        except OSError as error:
            status, answer = 0, str(error)
        for key in keys if status == 200 and isinstance(answer, dict) else ():
            if isinstance(answer.get(key), kind):
                return answer[key]
        # Servers give this refusal no code of its own.
        is_base_model = "messages" in body and "chat template" in quoted(answer)
        raise (_NoChatTemplate if is_base_model else ServerError)(
            f"The server's /{path} failed ({quoted(answer)}). Name a --tokenizer."
        )


class _Words:
    """A word or a mark is at least one token, nearly always, so lengths come out no shorter."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}

    def encode(self, prompt: str | Chat) -> list[int]:
        if not isinstance(prompt, str):
            prompt = "\n".join(str(message.get("content")) for message in prompt)
        return [self._ids.setdefault(word, len(self._ids)) for word in _WORD.findall(prompt)]

    def decode(self, ids: Sequence[int]) -> str:
        words = list(self._ids)
        if not all(0 <= token < len(words) for token in ids):
            raise BadInput("Token ids need the model's tokenizer. Name it with --tokenizer.")
        return "".join(words[token] for token in ids)
