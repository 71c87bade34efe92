"""Observe a cancel in the backend's own gauges and counters."""

import asyncio
import time

from ....errors import Unverified
from ....sessions.activity import Activity
from ....sessions.session import Observable
from ....sessions.stream import TokenStream
from ....sessions.text import TextEngine
from ..activity_watch import OTHER_CLIENT, POLL_S, QUIET_S, ActivityWatch
from ..situations import SHORT_REQUEST_TOKENS
from .evidence import NEIGHBOUR_S, ROOM_FOR_A_TEMPLATE, Companion, Stop

_PACING_S = 0.05
_QUIET_TOKENS = 4


class GaugeObserver:
    """An observer of two requests whose prompts have the same length."""

    is_estimate = False

    def __init__(self, engine: TextEngine, watch: ActivityWatch, after_events: int) -> None:
        self._engine, self._watch, self._after_events = engine, watch, after_events
        self._tok_s = 0.0
        """The victim's speed."""
        self._counters_are_live = False
        """Whether the counters rise while a request runs, and not only when it ends."""

    async def submit(self, prompt: list[int], tokens: int) -> TokenStream:
        return await self._watch.submit(prompt, tokens)

    async def add_neighbour(self, victim: TokenStream, prompt: list[int]) -> TokenStream:
        watch = self._watch
        await watch.until_shown()
        self._tok_s = await _measure_tok_s(victim, self._engine.observes(Observable.TOKEN_TIMES))
        # A server's step counter also counts the neighbour's steps, so the neighbour must be short.
        limit = victim.max_tokens // 4 if watch.is_shared else victim.max_tokens
        tokens = min(limit, max(SHORT_REQUEST_TOKENS, int(NEIGHBOUR_S * self._tok_s)))
        neighbour = await watch.submit(prompt, tokens)
        await watch.until_shown()
        if self._engine.max_num_seqs != 1:  # With one slot, the neighbour waits in the queue.
            await watch.until_started(neighbour)
        self._counters_are_live = (await watch.read()).work_since(watch.before) > 0
        return neighbour

    async def cancel(self, victim: TokenStream, neighbour: TokenStream) -> Stop:
        watch = self._watch
        deadline = (cancelled_at := time.monotonic()) + watch.timeout_s
        await victim.cancel()
        at_stop, gone_at = await watch.until_alone(neighbour, deadline), time.monotonic()
        beside = await Companion.finish(neighbour)
        self._tok_s = tok_s = victim.usage.decode_tok_s or self._tok_s
        quiet_s = min(max(QUIET_S, _QUIET_TOKENS / tok_s if tok_s else 0), watch.timeout_s)
        last, after_stop, worked_at = await watch.until_still(quiet_s, deadline)
        stop_s = max(gone_at, worked_at) - cancelled_at if at_stop and not last.requests else None
        if stop_s is None and last.is_lazy and not after_stop:
            raise Unverified(
                "This server's gauges can stay stale for 30 s. Raise --cancel-timeout."
            )
        if at_stop and at_stop.running_tokens is not None:
            by_neighbour = beside.tokens - at_stop.running_tokens if at_stop.requests else 0
            after_stop = max(after_stop, last.work_since(at_stop) - by_neighbour)
        counted = (last.gain_since(watch.before, "generated") or 0) - beside.tokens
        if watch.is_shared:
            self._rule_out_other_prompts(victim, neighbour, last)
            if last.prompt_tokens is None and stop_s is not None and not after_stop:
                self._rule_out_other_tokens(victim, counted, stop_s)
        generated = max(counted, last.gain_since(watch.before, "steps") or 0)
        if not self._counters_are_live:  # Estimate the tokens from the time to stop.
            generated = max(generated, victim.usage.completion_tokens + int(tok_s * (stop_s or 0)))
        kv_left = last.kv_usage and max(0, last.kv_usage - (watch.before.kv_usage or 0))
        return Stop(stop_s, generated, after_stop, beside, await watch.idle_cores(), kv_left)

    def _rule_out_other_prompts(
        self, victim: TokenStream, neighbour: TokenStream, last: Activity
    ) -> None:
        """Raise Unverified if the counters show a request that ran between two gauge readings."""
        # A cancelled request has no prompt count, but the neighbour's prompt has the same length.
        own_prompt_tokens = sum(
            stream.prefilled_tokens or other.usage.prompt_tokens or ROOM_FOR_A_TEMPLATE
            for stream, other in ((victim, neighbour), (neighbour, victim))
        )
        if (last.gain_since(self._watch.before, "prompt_tokens") or 0) > own_prompt_tokens:
            raise Unverified(OTHER_CLIENT)

    def _rule_out_other_tokens(self, victim: TokenStream, counted: int, stop_s: float) -> None:
        """Raise Unverified if the victim had no time to generate all the counted tokens."""
        plausible = victim.usage.completion_tokens + self._after_events + 2 * self._tok_s * stop_s
        if plausible < counted < victim.max_tokens:
            raise Unverified(OTHER_CLIENT)


async def _measure_tok_s(stream: TokenStream, has_exact_times: bool) -> float:
    """Return the stream's speed so far. A server's first tokens can arrive all at once."""
    while True:
        times = stream.token_times or [0.0]
        span_s = times[-1] - times[0]
        if has_exact_times or stream.has_ended or span_s > _PACING_S:
            return sum(at > times[0] for at in times) / span_s if span_s else 0
        await asyncio.sleep(POLL_S)
