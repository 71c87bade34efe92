"""A server's address and its key. Requests go to the address that was given, and to no other."""

import base64
import http.client
import json
import os
import time
from contextlib import closing
from typing import Any

from yarl import URL

from ..errors import BadInput
from .secrets import HIDDEN

KEY_VARIABLE = "OPENAI_API_KEY"
MOST_BYTES = 16 << 20

_ENDPOINTS = ("/completions", "/chat", "/models", "/v1")


def parse_url(text: str, option: str = "--url") -> URL:
    """`host:port` means http."""
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and url.port and " " not in url.host:
            url.host.encode("idna")
            return url
    except ValueError:
        pass
    raise BadInput(f"{option} must be an HTTP address, such as http://127.0.0.1:8000.")


def server_root(text: str) -> URL:
    """What `/v1`, `/metrics` and `/version` are under."""
    url = parse_url(text)
    path = url.path.rstrip("/")
    for endpoint in _ENDPOINTS:
        path = path.removesuffix(endpoint)
    return url.with_path(path).with_query(url.query)


def under(root: URL, path: str) -> URL:
    return (root / path).with_query(root.query)


def shown(url: URL) -> str:
    """Without a password or a query, which can hold a key."""
    return str(url.with_user(None).with_query(None))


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


def ask(url: URL, timeout_s: float, body: object = None) -> tuple[int, Any]:
    """One blocking GET, or a POST of `body`: its status and its answer. Raises OSError."""
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    headers = {"Content-Type": "application/json", **credentials(url, url)}
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
    deadline, answer = time.monotonic() + timeout_s, bytearray()
    try:
        with closing(kind(str(url.raw_host), url.port, timeout=timeout_s)) as connection:
            connection.request(method, url.raw_path_qs, data, headers)
            with connection.getresponse() as response:
                while part := response.read1(1 << 16):
                    answer += part
                    if len(answer) > MOST_BYTES or time.monotonic() > deadline:
                        raise OSError("its answer does not end")
                return response.status, as_json(bytes(answer))
    except http.client.HTTPException as error:
        raise OSError(f"no HTTP answer came: {quoted(error)}") from None


def _origin(url: URL) -> tuple[object, ...]:
    return url.scheme, url.host, url.port
