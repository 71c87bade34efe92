"""Bounded requests to a server, which follow no redirect to another address."""

from typing import Self

import aiohttp

from ...config.address import MOST_BYTES, credentials, parse_url, quoted, server_root, shown, under
from ...errors import WorkerError
from .metrics import MetricsUnreadable, ServerLoad, parse_load

_METRICS_TIMEOUT_S = 10.0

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


class MetricsPage:
    """A server's Prometheus page: `metrics_url`, or else the `/metrics` of `url`."""

    def __init__(self, url: str | None, metrics_url: str | None = None) -> None:
        root = server_root(url) if url else None
        if metrics_url:
            page = parse_url(metrics_url, "--metrics-url")
            self._url = under(page, "metrics") if page.path == "/" else page
        else:
            assert root
            self._url = under(root, "metrics")
        self.address = shown(self._url)
        self._headers = credentials(self._url, root)
        self._session: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def read(self, timeout_s: float = _METRICS_TIMEOUT_S) -> ServerLoad:
        """Raises MetricsUnreadable, or UnknownMetrics for a page without the known gauges."""
        self._session = self._session or new_session()
        url, timeout = self._url.with_user(None), aiohttp.ClientTimeout(total=timeout_s)
        try:
            for _ in range(2):  # A mounted page sends /metrics on to /metrics/.
                async with self._session.get(
                    url, headers=self._headers, timeout=timeout, allow_redirects=False
                ) as response:
                    if response.status == 200:
                        page = (await read_bounded(response)).decode(errors="replace")
                        return parse_load(page, self.address)
                if response.status not in (301, 302, 307, 308):
                    break
                url = url.with_path(f"{url.path.rstrip('/')}/").with_query(url.query)
            problem = f"HTTP {response.status}"
        except NETWORK_ERRORS as error:
            problem = describe_failure(error)
        raise MetricsUnreadable(
            f"{self.address} cannot be read ({problem}). llama-server needs --metrics and SGLang "
            "--enable-metrics; if the page is elsewhere, give it as --metrics-url."
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None
