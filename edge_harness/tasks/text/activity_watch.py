"""Poll a backend's gauges and counters to see when requests start and stop."""

import asyncio
import contextlib
import logging
import time
from typing import Self

from ...errors import Unverified
from ...sessions.activity import Activity
from ...sessions.session import Observable
from ...sessions.stream import TokenStream
from ...sessions.text import TextEngine
from .situations import submit_greedy

log = logging.getLogger(__name__)

POLL_S = 0.02
QUIET_S = 0.25
QUIET_CORES = 0.2
OTHER_CLIENT = (
    "Another client used the server during the test. Run it again when the server is idle."
)
IDLE_TIMEOUTS = 12
"""A shared backend gets this many times --cancel-timeout to become idle."""


class ActivityWatch:
    """A poller of one backend. It raises Unverified if it sees another client's requests."""

    def __init__(self, engine: TextEngine, before: Activity) -> None:
        self._engine, self.before = engine, before
        self.is_shared = not engine.observes(Observable.SLOTS)
        self.timeout_s = engine.route.settings.cancel_timeout
        self._streams: list[TokenStream] = []
        self._max_requests = 0
        """How many of this test's requests the gauges may show. A finished one never returns."""

    @classmethod
    async def start(cls, engine: TextEngine) -> Self:
        watch = cls(engine, await engine.activity())
        if watch.is_shared:
            await watch._until_idle()
        return watch

    async def submit(self, prompt: list[int], tokens: int) -> TokenStream:
        self._streams.append(await submit_greedy(self._engine, prompt, tokens))
        self._max_requests += 1
        return self._streams[-1]

    async def read(self) -> Activity:
        in_flight = sum(not stream.has_ended for stream in self._streams)
        now = await self._engine.activity()
        if self.is_shared and now.fell_since(self.before):
            raise Unverified("The server's counters fell, so it probably restarted. Try again.")
        if self.is_shared and now.requests > self._max_requests:
            raise Unverified(OTHER_CLIENT)
        self._max_requests = max(now.requests, in_flight)
        return now

    async def until_shown(self) -> Activity:
        """Wait until the gauges show every submitted request, or one of them has ended."""
        deadline = time.monotonic() + self.timeout_s
        while (now := await self.read()).requests < len(self._streams):
            if any(stream.has_ended for stream in self._streams):
                break
            if time.monotonic() > deadline:
                raise Unverified(
                    "The backend's gauges did not show our requests, so they cannot show a stop. "
                    "Check --metrics-url, or raise --cancel-timeout."
                )
            await asyncio.sleep(POLL_S)
        return now

    async def until_started(self, stream: TokenStream) -> None:
        """Wait for the stream's first token, but only briefly while a server has it queued."""
        started = time.monotonic()
        if not self.is_shared:  # A worker's stream has times only for the tokens that were read.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(anext(stream, None), self.timeout_s)
            return
        while not (stream.token_times or stream.has_ended):
            is_queued = (await self.read()).waiting
            if time.monotonic() - started > (QUIET_S if is_queued else self.timeout_s):
                return
            await asyncio.sleep(POLL_S)

    async def until_alone(self, beside: TokenStream, deadline: float) -> Activity | None:
        """Return the first reading that shows no request but `beside`, or None at the deadline."""
        while True:
            now = await self.read()
            if time.monotonic() > deadline:
                return None
            if now.requests <= (not beside.has_ended):
                return now
            await asyncio.sleep(POLL_S / 2)

    async def until_still(self, quiet_s: float, deadline: float) -> tuple[Activity, int, float]:
        """Wait until the backend does no work for `quiet_s`, or until the deadline.

        Return the last reading, the work in the last interval, and when work was last seen (or 0).
        """
        now, moved_at = await self.read(), 0.0
        while True:
            await asyncio.sleep(quiet_s)
            earlier, now = now, await self.read()
            if moved := now.work_since(earlier):
                moved_at = time.monotonic()
            if not (moved or now.requests) or time.monotonic() > deadline:
                return now, moved, moved_at

    async def idle_cores(self) -> float | None:
        """Return the backend's CPU use once it settles, as measured by the OS."""
        deadline = time.monotonic() + self.timeout_s
        while (used_s := (await self.read()).cpu_s) is not None:
            started = time.monotonic()
            await asyncio.sleep(QUIET_S)
            cores = (((await self.read()).cpu_s or 0) - used_s) / (time.monotonic() - started)
            if cores <= QUIET_CORES or time.monotonic() > deadline:
                return cores
        return None

    async def _until_idle(self) -> None:
        timeout_s = IDLE_TIMEOUTS * self.timeout_s
        deadline = time.monotonic() + timeout_s
        if self.before.requests:
            log.info("Waiting for the server to finish its %d requests", self.before.requests)
        while True:
            await asyncio.sleep(QUIET_S)
            earlier, self.before = self.before, await self._engine.activity()
            if self.before == earlier and not earlier.requests:
                return
            if time.monotonic() > deadline:
                raise Unverified(
                    f"The server was busy for {timeout_s:g} s ({self.before.running} running, "
                    f"{self.before.waiting} waiting). Run this again when it is idle."
                )
