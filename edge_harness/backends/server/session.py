"""A model behind an OpenAI-compatible server, with the interface of a TextEngine."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from ...config.address import as_json, under
from ...config.settings import parse_given
from ...errors import BadInput, Refused
from ...models.tokenizer import Prompt, as_source
from ...planning.plan import Plan
from .discovery import Server
from .http import NETWORK_ERRORS, MetricsPage, ServerError, describe_failure, read_bounded
from .request import Requester, describe_refusal
from .streaming.stream import ServerStream
from .tokenizer import ServerTokenizer

log = logging.getLogger(__name__)

_ASSUMED_CONTEXT = 4096


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int | None
    """None unless the server tells."""


@dataclass(frozen=True)
class Traffic:
    """What this engine has asked of the server since it opened, to tell it from others' load."""

    started: int = 0
    in_flight: int = 0
    abandoned: int = 0
    """Requests that were cancelled or failed. The server may have made more of them than came."""
    tokens: int = 0
    """All that have come, those of requests in flight included."""
    finished_tokens: int = 0
    """Those of the requests that ran to their end."""
    most_tokens: int = 0
    """The most that the server can have made for us: an unfinished request counts in full."""
    prompt_tokens: int = 0
    """As the server's counter has them, once each request has been answered."""

    def plus(self, stream: ServerStream) -> Self:
        said = stream.transcript
        tokens = stream.usage.completion_tokens if stream.is_whole else said.live_tokens
        prompt = said.evaluated_prompt_tokens or said.usage.prompt_tokens or len(stream.prompt_ids)
        return replace(
            self,
            started=self.started + 1,
            in_flight=self.in_flight + (not stream.has_ended),
            abandoned=self.abandoned + (stream.has_ended and not stream.is_whole),
            tokens=self.tokens + tokens,
            finished_tokens=self.finished_tokens + (tokens if stream.is_whole else 0),
            most_tokens=self.most_tokens + (tokens if stream.is_whole else stream.max_tokens),
            prompt_tokens=self.prompt_tokens + prompt,
        )


class ServerEngine:
    """Made by `open_engine(url=...)`. It belongs to the event loop that opened it."""

    placement = None

    def __init__(self, plan: Plan, server: Server, tokenizer: ServerTokenizer) -> None:
        settings = plan.route.settings
        self.plan, self.server, self.tokenizer = plan, server, tokenizer
        self._context = min(filter(None, [server.context, settings.max_model_len]), default=None)
        self.workload = Limits(self._context or _ASSUMED_CONTEXT, server.slots)
        self.metrics = MetricsPage(settings.url, settings.metrics_url)
        self.is_usable = True
        self.observers: set[Callable[[ServerStream], None]] = set()
        """Each is told of a request as it starts."""
        self._requester = Requester(server, tokenizer)
        self._unfinished: set[ServerStream] = set()
        self._ended = Traffic()

    @classmethod
    async def open(cls, plan: Plan) -> Self:
        if not (server := plan.route.server):
            raise Refused(*plan.refusals)
        tokenizer = await asyncio.to_thread(ServerTokenizer.find, server, plan.route.settings)
        if not tokenizer.is_exact:
            log.info("The server has no /tokenize. For prompts of exact length, give --tokenizer.")
        return cls(plan, server, tokenizer)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def traffic(self) -> Traffic:
        account = self._ended
        for stream in list(self._unfinished):
            account = account.plus(stream)
        return account

    async def submit(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0,
        seed: int | None = None,
        ignore_eos: bool = False,
        with_ids: bool = False,
    ) -> ServerStream:
        """Start a request. If the server refuses it, reading the stream raises.

        Text and chats go as they are, so that the server applies its own template. `with_ids`
        asks for ids from llama.cpp too, which then computes probabilities and is slower.
        """
        route = self.plan.route
        if not self.is_usable:
            raise ServerError(f"{route.name}: the engine is closed.")
        sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        options = {"max_tokens": route.settings.max_tokens, "temperature": 0}
        options |= parse_given(sampling, str)
        if ignore_eos:
            options["ignore_eos"] = True
        if with_ids and self.server.family == "llamacpp":
            is_chat = not isinstance(as_source(prompt), str | None)
            options |= {"logprobs": True, "top_logprobs": 1} if is_chat else {"logprobs": 1}
        are_ids = as_source(prompt) is None and self.tokenizer.is_exact
        ids = self.tokenizer.encode(prompt) if are_ids else []
        self._check_fits(ids, options["max_tokens"])
        send = partial(self._requester.stream, prompt, options)
        patience_s = route.settings.call_timeout
        stream = ServerStream(route.name, send, ids, options["max_tokens"], patience_s)
        self._unfinished.add(stream)
        stream.task.add_done_callback(lambda _: self._account_for(stream))
        for observer in self.observers:
            observer(stream)
        return stream

    async def greedy_ids(self, prompt: list[int], count: int) -> list[int] | None:
        """From llama.cpp's own endpoint, since its streams drop the ids of half characters."""
        if self.server.family != "llamacpp":
            return None
        body = {"prompt": list(prompt), "n_predict": count, "temperature": 0, "repeat_penalty": 1.0}
        body |= {"ignore_eos": True, "return_tokens": True}
        try:
            async with asyncio.timeout(self.plan.route.settings.call_timeout):
                url = under(self.server.root, "completion")
                async with await self._requester.post(url, body) as response:
                    if response.status != 200:
                        log.info("/completion: %s", await describe_refusal(response))
                        return None
                    answer: Any = as_json(await read_bounded(response))
        except NETWORK_ERRORS as error:
            raise ServerError(f"/completion failed: {describe_failure(error)}") from None
        ids = answer.get("tokens") if isinstance(answer, dict) else None
        is_whole = isinstance(ids, list) and [type(token) for token in ids] == [int] * count
        return ids if is_whole else None

    async def cancel_unfinished(self) -> None:
        await asyncio.gather(*(stream.cancel() for stream in list(self._unfinished)))

    async def close(self) -> None:
        """Hang up. The server is left as it is."""
        self.is_usable = False
        await self.cancel_unfinished()
        await self._requester.close()
        await self.metrics.close()

    def _account_for(self, stream: ServerStream) -> None:
        self._unfinished.discard(stream)
        self._ended = self._ended.plus(stream)

    def _check_fits(self, ids: list[int], max_tokens: int) -> None:
        """llama.cpp would cut the answer short without a word."""
        if ids and self._context and len(ids) + max_tokens > self._context:
            raise BadInput(
                f"A prompt of {len(ids)} tokens and {max_tokens} new ones exceed the context of "
                f"{self._context}. Shorten the prompt, lower --max-tokens or serve a longer one."
            )
