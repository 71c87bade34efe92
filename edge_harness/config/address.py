"""Parse a server's address."""

from yarl import URL

from ..errors import BadInput

_ENDPOINTS = ("/completions", "/chat", "/models", "/v1")


def parse_url(text: str, option: str = "--url") -> URL:
    """Parse an HTTP address. An address without a scheme, such as `host:port`, gets http."""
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
    """Return the server's base URL: the parent of `/v1`, `/metrics` and `/version`."""
    url = parse_url(text)
    path = url.path.rstrip("/")
    for endpoint in _ENDPOINTS:
        path = path.removesuffix(endpoint)
    return url.with_path(path).with_query(url.query)


def under(root: URL, path: str) -> URL:
    """Return the URL of `path` below `root`, keeping the query of `root`."""
    return (root / path).with_query(root.query)


def shown(url: URL) -> str:
    """Return the URL for display, without credentials or a query, which may contain a key."""
    return str(url.with_user(None).with_query(None))
