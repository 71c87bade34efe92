"""The HTTP client. A request goes only to the address that was given: no redirect is followed."""

import asyncio
import base64
import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
from yarl import URL

from ...config.secrets import HIDDEN
from ...errors import BadInput, Unverified, WorkerError
from ...machine.open_files import describe_limit
from ..threads import in_daemon_thread

KEY_VARIABLE = "OPENAI_API_KEY"
MAX_BYTES = 16 << 20

NETWORK_ERRORS = (aiohttp.ClientError, OSError)

_own_keys: dict[tuple[object, ...], str] = {}


class ServerError(WorkerError):
    """A server failed a request, or did not answer it."""

    code = "server_failed"


class TooManyFiles(Unverified):
    """This process cannot open another connection. The server is not at fault."""


def new_session() -> aiohttp.ClientSession:
    """Return an HTTP session that neither limits nor reuses connections.

    With a limit, time spent queued in the client would be measured as server latency. With reuse, a
    server could close an idle connection just as a request is sent on it.
    """
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


async def read_bounded(response: aiohttp.ClientResponse) -> bytes:
    """Read the response body. Raise ClientPayloadError if it is larger than MAX_BYTES."""
    body = bytearray()
    async for part in response.content.iter_any():
        body += part
        if len(body) > MAX_BYTES:
            raise aiohttp.ClientPayloadError(f"the response is over {MAX_BYTES >> 20} MiB")
    return bytes(body)


def is_out_of_files(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno == errno.EMFILE


def describe_failure(error: BaseException) -> str:
    if is_out_of_files(error):
        return describe_limit()
    if isinstance(error, aiohttp.ClientResponseError):  # str(error) would show the full URL.
        return quoted(f"the response is not HTTP: {error.message:.100}")
    return quoted(str(error) or "the request timed out")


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


@contextmanager
def using_key(server: URL, key: str) -> Iterator[None]:
    """Send `key`, and not the user's, to a server that the harness started."""
    _own_keys[_origin(server)] = key
    try:
        yield
    finally:
        _own_keys.pop(_origin(server), None)


def credentials(target: URL, server: URL | None) -> dict[str, str]:
    """Return the Authorization header for a request to `target`, if one applies.

    The API key is sent only to `server`. A user or password in the URL replaces the key.
    """
    if target.user or target.password:
        pair = f"{target.user or ''}:{target.password or ''}".encode()
        return {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}
    key = _own_keys.get(_origin(target)) or os.environ.get(KEY_VARIABLE, "").strip()
    if not key or server is None or _origin(target) != _origin(server):
        return {}
    if not (key.isascii() and key.isprintable()):
        raise BadInput(f"{KEY_VARIABLE} has an invalid character. Use only printable ASCII.")
    return {"Authorization": f"Bearer {key}"}


def quoted(message: object) -> str:
    """Return a server's message as one short, printable line.

    The API key is hidden, because some servers repeat a key that they reject.
    """
    if isinstance(message, dict):
        message = next(
            (message[key] for key in ("error", "message", "detail") if message.get(key)), ""
        )
        return quoted(message)
    text, key = str(message or ""), os.environ.get(KEY_VARIABLE, "").strip()
    text = " ".join((text.replace(key, HIDDEN) if key else text).split())
    return "".join(filter(str.isprintable, text[:400]))


def escaped(name: str) -> str:
    """Return the name with each control character written as its escape sequence."""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in name)


def as_json(body: bytes) -> Any:
    """Parse the body as JSON. Return it as text if it is not JSON."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


def _origin(url: URL) -> tuple[object, ...]:
    return url.scheme, url.host, url.port
