"""The HTTP client. A request goes only to the address that was given: no redirect is followed."""

import asyncio
import base64
import json
import os
from typing import Any

import aiohttp
from yarl import URL

from ...config.secrets import HIDDEN
from ...errors import BadInput, WorkerError
from ..threads import in_daemon_thread

KEY_VARIABLE = "OPENAI_API_KEY"
MOST_BYTES = 16 << 20

NETWORK_ERRORS = (aiohttp.ClientError, OSError)


class ServerError(WorkerError):
    """A server failed a request, or did not answer it."""

    code = "server_failed"


def new_session() -> aiohttp.ClientSession:
    """With no limit on connections, since a queue in the client would be timed as the server's.

    None is reused: a server may close an idle one just as a request goes out on it.
    """
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


async def read_bounded(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for part in response.content.iter_any():
        body += part
        if len(body) > MOST_BYTES:
            raise aiohttp.ClientPayloadError(f"the answer is over {MOST_BYTES >> 20} MiB")
    return bytes(body)


def describe_failure(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientResponseError):  # Its own text has the whole address.
        return quoted(f"the answer is not HTTP: {error.message:.100}")
    return quoted(str(error) or "no answer in time")


async def fetch(
    url: URL, timeout_s: float, body: object = None, key_for: URL | None = None
) -> tuple[int, bytes]:
    """GET the address, or POST `body` as JSON. Return the status and the body, or raise OSError.

    The API key is sent only if `url` has the same origin as `key_for`.
    """
    method, headers = "GET" if body is None else "POST", credentials(url, key_for)
    try:
        async with (
            asyncio.timeout(timeout_s),
            new_session() as session,
            session.request(
                method, url.with_user(None), json=body, headers=headers, allow_redirects=False
            ) as response,
        ):
            return response.status, await read_bounded(response)
    except NETWORK_ERRORS as error:
        raise OSError(describe_failure(error)) from None


def ask(url: URL, timeout_s: float, body: object = None) -> tuple[int, Any]:
    """Call `fetch` and block, even inside an event loop. Return the status and the parsed JSON."""
    status, data = in_daemon_thread(lambda: asyncio.run(fetch(url, timeout_s, body, url))).result()
    return status, as_json(data)


def credentials(target: URL, server: URL | None) -> dict[str, str]:
    """The key is for the server under test alone. A password in the address takes its place."""
    if target.user or target.password:
        pair = f"{target.user or ''}:{target.password or ''}".encode()
        return {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key or server is None or _origin(target) != _origin(server):
        return {}
    if not (key.isascii() and key.isprintable()):
        raise BadInput(f"{KEY_VARIABLE} has a character that no key has. Set it again.")
    return {"Authorization": f"Bearer {key}"}


def quoted(said: object) -> str:
    """A server's words, fit for a message. Some servers repeat the key that they reject."""
    if isinstance(said, dict):
        said = next((said[key] for key in ("error", "message", "detail") if said.get(key)), "")
        return quoted(said)
    text, key = str(said or ""), os.environ.get(KEY_VARIABLE, "").strip()
    text = " ".join((text.replace(key, HIDDEN) if key else text).split())
    return "".join(filter(str.isprintable, text[:400]))


def as_json(body: bytes) -> Any:
    """Or as text, where it is not JSON."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


def _origin(url: URL) -> tuple[object, ...]:
    return url.scheme, url.host, url.port
