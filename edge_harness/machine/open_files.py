"""This process's limit on open files. Each connection counts as one file."""

import sys

import psutil

from ..errors import Unverified

if sys.platform != "win32":
    import resource

_SPARE_FILES = 16  # Left free for the gate, the history and modules that are imported later.


def describe_limit() -> str:
    limit = f"`ulimit -n` is {_limit()}" if _limit() else "the system's limit"
    return f"the harness ran out of open files ({limit}). Raise the limit, or send fewer requests."


def require_connections(count: int) -> None:
    """Raise Unverified unless this process may open `count` more connections."""
    if sys.platform != "win32" and (limit := _limit()):
        needed = psutil.Process().num_fds() + count + _SPARE_FILES
        if needed > limit:
            raise Unverified(
                f"{count} requests at once need about {needed} open files, but `ulimit -n` is "
                f"{limit}. Run `ulimit -n {2 * needed}` first, or lower --concurrency."
            )


def _limit() -> int | None:
    if sys.platform == "win32":
        return None
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if soft == resource.RLIM_INFINITY else soft
