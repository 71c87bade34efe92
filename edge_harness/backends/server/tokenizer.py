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
from .http import ServerError, ask, escaped, quoted

_WORD = re.compile(r"\s*\w+|\s*\S|\s+")


class _NoChatTemplate(ServerError):
    """The served model has no chat template, because it is a base model."""


class Encoded(list[int]):
    """Token ids with their source text or chat, for a server that does not accept ids."""

    source: str | Chat


class ServerTokenizer:
    def __init__(self, codec: "Tokenizer | _RemoteTokenizer | _WordTokenizer", origin: str) -> None:
        self._codec, self.origin = codec, origin
        self.is_exact = not isinstance(codec, _WordTokenizer)
        """False if words are counted as tokens. Prompts are then sent as text."""

    @classmethod
    def find(cls, server: Server, settings: Settings) -> "ServerTokenizer":
        """Return the first that works: --tokenizer, the server's, local files, or words."""
        if settings.tokenizer:
            return cls(_from_files(settings.tokenizer), settings.tokenizer)
        with suppress(HarnessError):
            remote = _RemoteTokenizer(server, settings.call_timeout)
            if remote.encode("Hello"):
                return cls(remote, "the server")
        local = server.model if os.path.isdir(server.model) else None
        for name in filter(None, [settings.reference, local]):
            with suppress(HarnessError):
                return cls(_from_files(name), escaped(name))
        return cls(_WordTokenizer(), "words")

    def encode(self, prompt: Prompt) -> list[int]:
        """Return the prompt's token ids.

        The server's tokenizer makes a blocking request, so do not call this while other requests
        are being timed.
        """
        source = as_source(prompt)
        if source is None:
            return [token for token in prompt if isinstance(token, int)]
        try:
            ids = Encoded(self._codec.encode(source))
        except _NoChatTemplate:
            return self.encode(jinja2.Template(PLAIN_CHAT).render(messages=source))
        ids.source = source
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._codec.decode(ids)

    def as_prompt(self, ids: Sequence[int]) -> str:
        return (
            self._codec.as_prompt(ids) if isinstance(self._codec, Tokenizer) else self.decode(ids)
        )


def _from_files(name: str) -> Tokenizer:
    return Tokenizer(open_files(name, needs_weights=False))


class _RemoteTokenizer:
    """A tokenizer that calls the `/tokenize` endpoint of vLLM, SGLang or llama.cpp."""

    def __init__(self, server: Server, timeout_s: float) -> None:
        self._server, self._timeout_s = server, timeout_s
        self._is_llama = server.family == "llamacpp"

    def encode(self, prompt: str | Chat) -> list[int]:
        is_text = isinstance(prompt, str)
        if not self._is_llama:
            key = "prompt" if is_text else "messages"
            ids = self._ask("tokenize", {key: prompt}, list, "tokens")
        else:
            if not is_text:
                prompt = self._ask("apply-template", {"messages": prompt}, str, "prompt")
            # llama.cpp removes the start token from a rendered template, and adds it back here.
            ids = self._ask("tokenize", {"content": prompt, "add_special": True}, list, "tokens")
        if not all(type(token) is int for token in ids):
            raise ServerError("The server's /tokenize returned no ids. Give --tokenizer.")
        return list(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._ask("detokenize", {"tokens": list(ids)}, str, "prompt", "content", "text"))

    def _ask(self, path: str, body: dict[str, Any], kind: type, *keys: str) -> Any:
        url = under(self._server.root, path)
        try:
            status, answer = ask(url, self._timeout_s, {"model": self._server.model, **body})
        except OSError as error:
            status, answer = 0, str(error)
        for key in keys if status == 200 and isinstance(answer, dict) else ():
            if isinstance(answer.get(key), kind):
                return answer[key]
        # Servers have no error code for a missing chat template, so check the message.
        is_base_model = "messages" in body and "chat template" in quoted(answer)
        raise (_NoChatTemplate if is_base_model else ServerError)(
            f"The server's /{path} failed ({quoted(answer)}). Give a tokenizer with --tokenizer."
        )


class _WordTokenizer:
    """A fallback that counts each word or punctuation mark as one token.

    A real tokenizer nearly always gives at least as many tokens, so prompts are not too short.
    """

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
