"""A text session on an OpenAI-compatible server."""

import asyncio
import logging
from dataclasses import replace
from functools import partial
from typing import Any, Self

from ...config.address import under
from ...errors import Refused
from ...machine.listeners import find_server_processes, runs_on_this_host
from ...models.tokenizer import Prompt, as_source
from ...planning.plan import Plan
from ...sessions.activity import Activity
from ...sessions.distribution import Distribution
from ...sessions.text import Sampling, TextEngine
from .claims import ClaimChecker
from .discovery import Server, ServerRoute
from .http import ServerError, as_json, fetch, quoted
from .log_probabilities import READERS
from .metrics import MetricsPage
from .request import Requester
from .streaming.events import Transcript
from .streaming.stream import ServerStream
from .tokenizer import ServerTokenizer
from .traffic import Traffic, TrafficCounter

log = logging.getLogger(__name__)


class ServerEngine(TextEngine):
    """A text engine that sends its requests to a server."""

    _requester_type = Requester

    def __init__(self, plan: Plan, server: Server, tokenizer: ServerTokenizer) -> None:
        settings = plan.route.settings
        context = min(filter(None, [server.context, settings.max_model_len]), default=None)
        super().__init__(plan, tokenizer, context, server.slots)
        self.server, self.versions = server, plan.route.versions
        self.bars_end_of_text = self._is_llama_cpp = server.family == "llamacpp"
        if server.family in ("llamacpp", "ollama") and plan.dtype == "float32":
            # Their KV cache is float16 by default, and they do not report its type.
            self.precision = "float16"
        self._counter = TrafficCounter()
        self.observers = {self._counter.add}
        """Callbacks that receive each request's stream when the request starts."""
        self.metrics = self._metrics_page()
        self._requester = self._requester_type(server, tokenizer)
        self._claims = ClaimChecker(tokenizer)
        self._is_open = True

    @classmethod
    async def open(cls, plan: Plan) -> Self:
        if not isinstance(route := plan.route, ServerRoute):
            raise Refused(*plan.refusals)
        tokenizer = await asyncio.to_thread(ServerTokenizer.find, route.server, route.settings)
        if not tokenizer.is_exact:
            log.info("The server has no /tokenize. For prompts of exact length, give --tokenizer.")
        return cls(plan, route.server, tokenizer)

    @property
    def is_usable(self) -> bool:
        return self._is_open

    @property
    def runs_on_this_host(self) -> bool:
        return runs_on_this_host(self.server.address)

    @property
    def traffic(self) -> Traffic:
        """The requests and tokens that this engine has asked of the server."""
        streams = (it for it in self._unfinished if isinstance(it, ServerStream))
        live = sum(stream.transcript.live_tokens for stream in streams)
        return replace(self._counter.total, tokens=self._counter.total.tokens + live)

    def process_ids(self) -> set[int]:
        return find_server_processes(self.server.address)

    async def activity(self) -> Activity:
        return await self.metrics.read()

    async def greedy_ids(self, prompt: list[int], count: int) -> list[int] | None:
        """Return greedy token ids from llama.cpp's /completion endpoint, or None.

        llama.cpp's streams leave out the ids of tokens that are part of a character.
        """
        if not self._is_llama_cpp:
            return None
        body = {"model": self.server.model, "prompt": list(prompt), "n_predict": count}
        body |= {"temperature": 0, "repeat_penalty": 1.0, "ignore_eos": True, "return_tokens": True}
        url, timeout_s = under(self.server.root, "completion"), self.route.settings.call_timeout
        try:
            status, data = await fetch(url, timeout_s, body, key_for=url)
        except OSError as error:
            raise ServerError(f"The request to the server's /completion failed: {error}") from None
        answer = as_json(data)
        if status != 200:
            log.info("/completion: HTTP %d (%s)", status, quoted(answer))
        ids = answer.get("tokens") if isinstance(answer, dict) else None
        is_complete = isinstance(ids, list) and [type(token) for token in ids] == [int] * count
        return ids if is_complete else None

    async def distributions(self, tokens: list[int], start: int) -> list[Distribution]:
        if read := READERS.get(self.server.family):
            return await read(self.server, tokens, start, self.route.settings.call_timeout)
        return await super().distributions(tokens, start)

    async def cancel_unfinished(self) -> None:
        # Cancel all at once, or the server starts a queued request each time a slot is freed.
        await asyncio.gather(*(stream.cancel() for stream in self._unfinished))

    async def close(self) -> None:
        self._is_open = False
        await self.cancel_unfinished()
        await self._requester.close()

    async def _check_claims(self, prompt: Prompt, transcript: Transcript) -> str | None:
        return await self._claims.check(prompt, transcript, self._requester.sends_ids)

    def _note_end_of_text(self, transcript: Transcript) -> None:
        """Learn that a server of unknown type has no `ignore_eos`. OpenAI's API has none."""
        if transcript.finish_reason == "stop":
            self.stops_at_end_of_text = True

    def _metrics_page(self) -> MetricsPage:
        return MetricsPage(self.route.settings.url, self.route.settings.metrics_url)

    def _sampling_options(self, sampling: Sampling) -> dict[str, Any]:
        options: dict[str, Any] = {
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
        }
        if sampling.seed is not None:
            options["seed"] = sampling.seed
        if sampling.ignore_eos:
            options["ignore_eos"] = True
        return options

    async def _start(self, prompt: Prompt, sampling: Sampling) -> ServerStream:
        """Start a request.

        Text and chats are sent unchanged, so the server applies its template.
        """
        if not self._is_open:
            raise ServerError(f"{self.route.name}: the engine is closed. Open a new one.")
        source, max_tokens = as_source(prompt), sampling.max_tokens
        options = self._sampling_options(sampling)
        # llama.cpp returns token ids only together with log probabilities.
        if sampling.with_ids and self._is_llama_cpp:
            is_chat = not isinstance(source, str | None)
            options |= {"logprobs": True, "top_logprobs": 1} if is_chat else {"logprobs": 1}
        ids = self.tokenizer.encode(prompt) if source is None and self.tokenizer.is_exact else []
        self._check_fits(ids, max_tokens)
        send = partial(self._requester.stream, prompt, options)
        timeout_s = self.route.settings.call_timeout
        check = partial(self._check_claims, prompt)
        transcript = self._requester.transcript_type(max_tokens)
        stream = ServerStream(self.route.name, send, check, ids, transcript, timeout_s)
        if sampling.ignore_eos and self.server.family is None:
            stream.task.add_done_callback(lambda _: self._note_end_of_text(transcript))
        self._unfinished.add(stream)
        stream.task.add_done_callback(lambda _: self._unfinished.discard(stream))
        for observer in self.observers:
            observer(stream)
        return stream
