"""Detect other clients' requests to a server, from its gauges and counters."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from ...gate.signals.signal import Signal
from ...machine.osfiles import Unreadable
from ...sessions.activity import Activity, ActivityUnreadable
from ...sessions.session import Session
from ..threads import in_daemon_thread
from .metrics import MetricsPage
from .session import ServerEngine
from .traffic import Traffic, TrafficCounter

_RETRY_DELAYS_S = (0.05, 0.25, 0.5)  # The metrics can lag behind the harness's requests.
_SGLANG_STALE_S = 35.0
_TIMEOUT_S, _TIMEOUT_UNDER_LOAD_S = 10.0, 120.0  # llama.cpp answers only between prefill steps.


@dataclass(frozen=True)
class _Reading:
    load: Activity
    own: Traffic
    """The harness's own traffic, just after the page arrived."""
    own_requests: int
    """The most requests that the harness can have had in flight while the page was read."""


class ServerSignal(Signal):
    """The gate's signal for other clients of a server.

    The gauges show requests that are in flight. The counters also show requests that started and
    ended between two polls.
    """

    def __init__(self, url: str | None, metrics_url: str | None = None) -> None:
        if not (url or metrics_url):
            raise Unreadable("neither --url nor --metrics-url was given")
        self._own = TrafficCounter()
        self._page = MetricsPage(url, metrics_url)
        self._recent: deque[tuple[float, int]] = deque()
        self._last_idle = self._last = self._read()

    @property
    def activity(self) -> Activity:
        return self._last.load

    def count_as_ours(self, session: Session) -> None:
        if isinstance(session, ServerEngine):
            session.observers.add(self._own.add)

    def gaps(self) -> dict[str, str]:
        # SGLang shows a counter only after its first increase.
        if self.activity.generated is not None or self.activity.is_lazy:
            return {}
        return {"server counters": "the page has no counters, so requests between polls are missed"}

    def sample(self) -> list[str]:
        try:
            now = self._read()
            for pause_s in _RETRY_DELAYS_S:
                if now.own.started == self._last_idle.own.started or not self._may_lag(now):
                    break
                time.sleep(pause_s)
                now = self._read()
        except ActivityUnreadable as error:
            raise Unreadable(error.problem) from None
        complaints = [*self._from_gauges(now), *self._from_counters(now)]
        if own_since := self._own_requests_since(now):
            self._recent.append((time.monotonic(), own_since))
        while self._recent and self._recent[0][0] < time.monotonic() - _SGLANG_STALE_S:
            self._recent.popleft()
        self._last = now
        if not now.own_requests:
            self._last_idle = now
        return complaints

    def _read(self) -> _Reading:
        before = self._own.total
        reading = self._page.read(_TIMEOUT_UNDER_LOAD_S if before.in_flight else _TIMEOUT_S)
        # Use a new thread, because the caller's thread may be running an event loop.
        load, after = in_daemon_thread(lambda: asyncio.run(reading)).result(), self._own.total
        return _Reading(load, after, before.in_flight + after.started - before.started)

    def _own_requests_since(self, now: _Reading) -> int:
        return self._last.own.in_flight + now.own.started - self._last.own.started

    def _may_lag(self, now: _Reading) -> bool:
        return bool(self._from_gauges(now) or self._from_counters(now) or self._uncounted(now))

    def _from_gauges(self, now: _Reading) -> list[str]:
        load, own = now.load, now.own_requests
        if load.is_lazy:  # SGLang's gauges can keep old values for half a minute.
            own = max(self._own_requests_since(now), *(count for _, count in self._recent), 0)
        if load.requests <= own:
            return []
        among = f", of which the harness sent {own}" if own else ""
        return [f"{load.running} running, {load.waiting} waiting{among}"]

    def _from_counters(self, now: _Reading) -> list[str]:
        """Return the signs of other clients in the counters, since the harness was last idle.

        A running request of the harness counts as its full `max_tokens`.
        """
        then = self._last_idle
        if decreased := now.load.fell_since(self._last.load):
            return [f"counters decreased ({', '.join(decreased)}), as after a server restart"]
        generated, prefilled, steps = (
            now.load.gain_since(then.load, counter) or 0
            for counter in ("generated", "prompt_tokens", "steps")
        )
        if (extra := generated - (now.own.most_tokens - then.own.most_tokens)) > 0:
            return [f"{_count(extra, 'token')} generated for other clients"]
        extra = prefilled - (now.own.prompt_tokens - then.own.prompt_tokens)
        if extra > 0 and self._is_settled(now):
            return [f"{_count(extra, 'prompt token')} processed for other clients"]
        if steps and now.own.started == then.own.started:
            return [f"{_count(steps, 'decode step')} for other clients"]
        if missing := self._uncounted(now):
            return [
                f"the counter misses {_count(missing, 'token')} of the harness, so it may miss "
                "other clients too; the page must belong to the server at --url and not be cached"
            ]
        return []

    def _is_settled(self, now: _Reading) -> bool:
        """Return whether the harness knows exactly how much work its own requests caused."""
        return not now.own_requests and now.own.abandoned == self._last_idle.own.abandoned

    def _uncounted(self, now: _Reading) -> int:
        generated = now.load.gain_since(self._last_idle.load, "generated") or 0
        if self.gaps() or not self._is_settled(now):
            return 0
        return max(0, now.own.finished_tokens - self._last_idle.own.finished_tokens - generated)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
