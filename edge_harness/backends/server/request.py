"""Send a completion request in the most exact form that the server accepts."""

from collections.abc import Callable, Sequence
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from ...config.address import under
from ...models.tokenizer import Prompt, as_source
from .discovery import Server
from .http import KEY_VARIABLE, as_json, credentials, new_session, quoted, read_bounded
from .streaming.events import BrokenStream, RejectedRequest, Transcript
from .tokenizer import ServerTokenizer

# Ask for token counts or ids in each chunk. Turn off the repetition penalty, because a server's
# default penalty changes greedy output.
_EXTENSIONS: dict[str | None, dict[str, object]] = {
    "vllm": {"return_token_ids": True, "repetition_penalty": 1.0},
    "llamacpp": {"timings_per_token": True, "repeat_penalty": 1.0},
    "sglang": {"repetition_penalty": 1.0},
    None: {"return_token_ids": True},
}
_OPTIONAL = ("return_token_ids", "stream_options", "ignore_eos")
_FORMS = ("ids", "text", "chat")
_NOT_UNDERSTOOD = (400, 404, 405, 415, 422, 501)


class Requester:
    """A sender of streaming requests, which remembers what the server accepts."""

    transcript_type = Transcript

    def __init__(self, server: Server, tokenizer: ServerTokenizer) -> None:
        self._server, self._tokenizer = server, tokenizer
        self._headers = {"Content-Type": "application/json", **credentials(server.api, server.api)}
        self._session = new_session()
        self._form = "ids" if tokenizer.is_exact else "text"
        self._rejected: set[str] = set()

    @property
    def sends_ids(self) -> bool:
        return self._form == "ids"

    async def stream(
        self, prompt: Prompt, options: dict[str, Any], on_send: Callable[[], None]
    ) -> aiohttp.ClientResponse:
        """Send a streaming request and return the response, or raise BrokenStream.

        If a server of unknown type rejects an option or a form of prompt, retry without it, and
        leave it out of later requests too.
        """
        options = {
            "stream": True,
            "stream_options": {"include_usage": True},
            **_EXTENSIONS[self._server.family],
            **options,
        }
        forms = list(_FORMS[_FORMS.index(self._form) :])
        first_refusal = None
        while True:
            path, body = self._build_request(prompt, forms[0])
            body |= {key: value for key, value in options.items() if key not in self._rejected}
            response = await self._post(under(self._server.api, path), body, on_send)
            if response.status == 200:
                self._form = forms[0]
                return await _as_stream(response)
            refusal = await _describe_refusal(response)
            may_retry = self._server.family is None and response.status in _NOT_UNDERSTOOD
            if may_retry and (
                named := [key for key in _OPTIONAL if key in body and key in refusal]
            ):
                self._rejected.update(named)
                continue
            first_refusal = first_refusal or refusal
            if not may_retry or "messages" in body:
                raise _error_for(response.status, first_refusal)
            if isinstance(body["prompt"], str):
                if response.status in (400, 422) and "chat" not in refusal:
                    raise BrokenStream(first_refusal)
                forms = ["chat"]
            else:
                forms = forms[1:]

    async def _open_stream(
        self, url: URL, body: dict[str, Any], on_send: Callable[[], None]
    ) -> aiohttp.ClientResponse:
        """Send one streaming request, with no retry."""
        response = await self._post(url, body, on_send)
        if response.status != 200:
            raise _error_for(response.status, await _describe_refusal(response))
        return await _as_stream(response)

    async def _post(
        self, url: URL, body: dict[str, Any], on_send: Callable[[], None]
    ) -> aiohttp.ClientResponse:
        data = msgspec.json.encode({"model": self._server.model, **body})
        on_send()
        return await self._session.post(
            url.with_user(None), data=data, headers=self._headers, allow_redirects=False
        )

    async def close(self) -> None:
        await self._session.close()

    def _build_request(self, prompt: Prompt, form: str) -> tuple[str, dict[str, Any]]:
        source = as_source(prompt)
        if source is None:
            ids: Sequence[Any] = prompt
            if form == "ids":
                return "completions", {"prompt": list(ids)}
            source = getattr(prompt, "source", None) or self._tokenizer.decode(ids)
        if isinstance(source, str):
            if form != "chat":
                return "completions", {"prompt": source}
            source = [{"role": "user", "content": source}]
        return "chat/completions", {"messages": source}


def _error_for(status: int, refusal: str) -> BrokenStream:
    return (RejectedRequest if status in _NOT_UNDERSTOOD else BrokenStream)(refusal)


async def _describe_refusal(response: aiohttp.ClientResponse) -> str:
    async with response:
        message = quoted(as_json(await read_bounded(response)))
    remedy = f" Set {KEY_VARIABLE} to the server's key." if response.status in (401, 403) else ""
    return f"HTTP {response.status} ({message}).{remedy}"


async def _as_stream(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if response.content_type in ("application/json", "text/html"):
        raise BrokenStream(f"the response is not a stream: {await _describe_refusal(response)}")
    return response
