"""Observe a cancel in the CPU time of a server that has no metrics.

The observer first measures what a token costs. CPU time after the cancel then converts to tokens.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Self

from ....errors import Unverified
from ....machine.server_processes import ServerProcesses
from ....sessions.stream import TokenStream
from ....sessions.text import TextEngine
from ..activity_watch import IDLE_TIMEOUTS, OTHER_CLIENT, POLL_S, QUIET_CORES, QUIET_S
from ..situations import SHORT_REQUEST_TOKENS, submit_greedy
from .evidence import NEIGHBOUR_S, Companion, Stop, require_running

# Sending a token costs CPU time too, and that cost ends at a hang-up even if a GPU goes on.
_MIN_BUSY_CORES, _MIN_TOKEN_CPU_S = 0.05, 0.003
_MEASURABLE_CPU_S = 0.2  # The OS counts CPU time in steps of up to 16 ms.
_WINDOW_S, _LONGEST_CALIBRATION_S, _CALIBRATION_TOKENS = 0.5, 2.0, 8
_LEAST_REMAINING_S, _QUIET_SHARE = 2.5, 0.15


@dataclass(frozen=True)
class _Work:
    """The CPU time that a server used in an interval, beyond what it uses when idle."""

    cpu_s: float
    seconds: float

    @property
    def cores(self) -> float:
        return self.cpu_s / self.seconds


class CpuTimeObserver:
    is_estimate = True

    def __init__(self, engine: TextEngine, processes: ServerProcesses) -> None:
        self._engine, self._processes = engine, processes
        self._timeout_s = engine.route.settings.cancel_timeout
        self._idle_cores = self._busy_cores = self._tok_s = 0.0

    @classmethod
    async def start(cls, engine: TextEngine, processes: ServerProcesses) -> Self:
        """Wait until the server is idle, and measure its CPU use then."""
        observer = cls(engine, processes)
        deadline = time.monotonic() + IDLE_TIMEOUTS * observer._timeout_s
        while (cores := (await observer._work_during(_WINDOW_S)).cores) > QUIET_CORES:
            if time.monotonic() > deadline:
                raise Unverified(
                    f"The server uses {cores:.1f} cores without a request from the harness, so "
                    "its CPU time cannot show a stop. Run this again when it is idle."
                )
        # The end of an earlier request must not count as idle use.
        observer._idle_cores = min(cores, (await observer._work_during(QUIET_S)).cores)
        return observer

    async def submit(self, prompt: list[int], tokens: int) -> TokenStream:
        return await submit_greedy(self._engine, prompt, tokens)

    async def add_neighbour(self, victim: TokenStream, prompt: list[int]) -> TokenStream:
        await self._calibrate(victim)
        remaining = victim.max_tokens - len(victim.token_times)
        if remaining < max(4 * SHORT_REQUEST_TOKENS, _LEAST_REMAINING_S * self._tok_s):
            raise Unverified(
                "The request was too near its end for CPU time to show an early stop. "
                "Raise --max-model-len, or the server's context."
            )
        tokens = max(SHORT_REQUEST_TOKENS, int(NEIGHBOUR_S * self._tok_s))
        neighbour = await self.submit(prompt, min(tokens, remaining // 4))
        deadline = time.monotonic() + QUIET_S  # A server with one slot queues the neighbour.
        while not neighbour.token_times and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        return neighbour

    async def cancel(self, victim: TokenStream, neighbour: TokenStream) -> Stop:
        cancelled, received = self._read(), len(neighbour.token_times)
        await victim.cancel()
        beside = await Companion.finish(neighbour)
        still_working = await self._until_quiet()
        # The neighbour's own tokens explain part of the work after the cancel.
        used, owed = self._tokens(self._work_since(cancelled)), max(beside.tokens - received, 0)
        extra, delivered = max(used - owed, 0), victim.usage.completion_tokens
        # A token's cost varies. So allow twice the neighbour's, and count half the rest as all.
        is_late = still_working or used - 2 * owed > self._timeout_s * self._tok_s
        ran_to_its_end = 2 * extra >= victim.max_tokens - delivered
        if (is_late or ran_to_its_end) and self._processes.has_clients():
            raise Unverified(OTHER_CLIENT)
        stop_s = None if is_late else extra / self._tok_s
        generated = victim.max_tokens if ran_to_its_end else delivered + extra
        return Stop(stop_s, generated, still_working, beside)

    async def _calibrate(self, victim: TokenStream) -> None:
        """Measure the victim's speed and CPU use. Raise Unverified if the work is elsewhere."""
        start, received = self._read(), len(victim.token_times)
        if why := self._processes.why_a_proxy():
            raise Unverified(why)
        while True:
            await asyncio.sleep(QUIET_S)
            await require_running(victim)
            work, tokens = self._work_since(start), len(victim.token_times) - received
            is_enough = work.cpu_s >= _MEASURABLE_CPU_S or work.seconds >= _LONGEST_CALIBRATION_S
            if is_enough and tokens >= _CALIBRATION_TOKENS:
                break
        self._busy_cores, self._tok_s = work.cores, tokens / work.seconds
        if work.cores < _MIN_BUSY_CORES or work.cpu_s / tokens < _MIN_TOKEN_CPU_S:
            raise Unverified(
                f"The server has no metrics, and it uses only {max(work.cores, 0):.2f} cores while "
                "it generates, as on a GPU or an NPU. So its CPU time cannot show a stop. "
                "Turn on its metrics, if it has any."
            )

    async def _until_quiet(self) -> int:
        """Wait until the CPU use is back at idle. Return 0, or the tokens of the last interval."""
        deadline = time.monotonic() + self._timeout_s
        window_s = max(_WINDOW_S, _MEASURABLE_CPU_S / self._busy_cores, 2 / self._tok_s)
        while (work := await self._work_during(window_s)).cores > _QUIET_SHARE * self._busy_cores:
            if time.monotonic() > deadline:
                return max(self._tokens(work), 1)
        return 0

    def _tokens(self, work: _Work) -> int:
        return round(work.cpu_s / self._busy_cores * self._tok_s)

    async def _work_during(self, seconds: float) -> _Work:
        start = self._read()
        await asyncio.sleep(seconds)
        return self._work_since(start)

    def _work_since(self, start: tuple[float, float]) -> _Work:
        cpu_s, seconds = (now - then for now, then in zip(self._read(), start, strict=True))
        return _Work(cpu_s - self._idle_cores * seconds, seconds)

    def _read(self) -> tuple[float, float]:
        return self._processes.cpu_s(), time.monotonic()
