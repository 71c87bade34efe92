"""Requests to a server that are not ours, from its gauges and its counters."""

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

_SECOND_LOOKS_S = (0.05, 0.25, 0.5)  # A page can trail our own requests by a moment.
_SGLANG_STALE_S = 35.0
_PATIENCE_S, _PATIENCE_UNDER_LOAD_S = 10.0, 120.0  # llama.cpp answers between two prefill steps.


@dataclass(frozen=True)
class _Reading:
    load: Activity
    ours: Traffic
    """Just after the page came."""
    our_requests: int
    """The most that can have been there while the page was made."""


class ServerSignal(Signal):
    """The gauges show a request that is there. The counters show one that came and went."""

    def __init__(self, url: str | None, metrics_url: str | None = None) -> None:
        if not (url or metrics_url):
            raise Unreadable("neither --url nor --metrics-url was given")
        self._ours = TrafficCounter()
        self._page = MetricsPage(url, metrics_url)
        self._lately: deque[tuple[float, int]] = deque()
        self._at_rest = self._last = self._read()

    @property
    def activity(self) -> Activity:
        return self._last.load

    def count_as_ours(self, session: Session) -> None:
        if isinstance(session, ServerEngine):
            session.observers.add(self._ours.add)

    def gaps(self) -> dict[str, str]:
        # SGLang shows a counter only once it has counted.
        if self.activity.generated is not None or self.activity.is_lazy:
            return {}
        return {"server counters": "the page has none, so a request between two polls goes unseen"}

    def sample(self) -> list[str]:
        try:
            now = self._read()
            for pause_s in _SECOND_LOOKS_S:
                if now.ours.started == self._at_rest.ours.started or not self._may_trail(now):
                    break
                time.sleep(pause_s)
                now = self._read()
        except ActivityUnreadable as error:
            raise Unreadable(error.problem) from None
        complaints = [*self._from_gauges(now), *self._from_counters(now)]
        if ours_since := self._our_requests_since(now):
            self._lately.append((time.monotonic(), ours_since))
        while self._lately and self._lately[0][0] < time.monotonic() - _SGLANG_STALE_S:
            self._lately.popleft()
        self._last = now
        if not now.our_requests:
            self._at_rest = now
        return complaints

    def _read(self) -> _Reading:
        before = self._ours.total
        reading = self._page.read(_PATIENCE_UNDER_LOAD_S if before.in_flight else _PATIENCE_S)
        # In a thread of its own, because the caller's thread may be running an event loop.
        load, after = in_daemon_thread(lambda: asyncio.run(reading)).result(), self._ours.total
        return _Reading(load, after, before.in_flight + after.started - before.started)

    def _our_requests_since(self, now: _Reading) -> int:
        return self._last.ours.in_flight + now.ours.started - self._last.ours.started

    def _may_trail(self, now: _Reading) -> bool:
        return bool(self._from_gauges(now) or self._from_counters(now) or self._uncounted(now))

    def _from_gauges(self, now: _Reading) -> list[str]:
        load, ours = now.load, now.our_requests
        if load.is_lazy:  # Its gauges can keep their last values for half a minute.
            ours = max(self._our_requests_since(now), *(count for _, count in self._lately), 0)
        if load.requests <= ours:
            return []
        among = f", of which {ours} ours" if ours else ""
        return [f"{load.running} running, {load.waiting} waiting{among}"]

    def _from_counters(self, now: _Reading) -> list[str]:
        """Since we last had no request there. One of ours that is running counts in full."""
        then = self._at_rest
        if fallen := now.load.fell_since(self._last.load):
            return [f"its counters fell ({', '.join(fallen)}), as at a restart"]
        made, read, steps = (
            now.load.gain_since(then.load, counter) or 0
            for counter in ("generated", "prompt_tokens", "steps")
        )
        if (extra := made - (now.ours.most_tokens - then.ours.most_tokens)) > 0:
            return [f"{_count(extra, 'token')} generated for others"]
        extra = read - (now.ours.prompt_tokens - then.ours.prompt_tokens)
        if extra > 0 and self._is_settled(now):
            return [f"{_count(extra, 'prompt token')} read for others"]
        if steps and now.ours.started == then.ours.started:
            return [f"{_count(steps, 'decode step')} for others"]
        if missing := self._uncounted(now):
            return [
                f"its counter misses {_count(missing, 'token')} of ours, so it can hide others'; "
                "the page must be that of the server at --url, and not cached"
            ]
        return []

    def _is_settled(self, now: _Reading) -> bool:
        """Whether we know exactly what the server has done for us."""
        return not now.our_requests and now.ours.abandoned == self._at_rest.ours.abandoned

    def _uncounted(self, now: _Reading) -> int:
        made = now.load.gain_since(self._at_rest.load, "generated") or 0
        if self.gaps() or not self._is_settled(now):
            return 0
        return max(0, now.ours.finished_tokens - self._at_rest.ours.finished_tokens - made)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
