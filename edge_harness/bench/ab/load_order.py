"""Cancel the effect of load order on an A/B test.

The side that loads first gets the system's scattered free pages, and can decode 5% slower for
that. So the sides are reloaded in the opposite order from time to time, and each pair is averaged
with one from the other order.
"""

import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping

Pair = tuple[Mapping[str, float], Mapping[str, float]]

_FEWEST_IN_A_ROW = 16
_OVERRUN = 1.1


class BothLoadOrders:
    """A source of pairs that are each the geometric mean of one pair from each load order."""

    def __init__(
        self,
        measure: Callable[[], Awaitable[Pair]],
        swap: Callable[[], Awaitable[None]],
        max_time: float,
    ) -> None:
        self._measure, self._swap, self._max_time = measure, swap, max_time
        self._unmatched: deque[Pair] = deque()
        self._count, self._measuring_s = 0, 0.0
        self.loading_s = 0.0

    async def next(self) -> Pair:
        if not self._unmatched:
            await self._measure_ahead()
            began = time.monotonic()
            await self._swap()
            self.loading_s += time.monotonic() - began
        self._count += 1
        (a, b), (other_a, other_b) = self._unmatched.popleft(), await self._timed()
        return _mean(a, other_a), _mean(b, other_b)

    async def _measure_ahead(self) -> None:
        """Measure as many pairs as there are so far, so that reloads get rarer."""
        # Leave half of the remaining time for the other order, with a margin, so that no reload
        # is needed for the last few seconds.
        until_s = (self._measuring_s + self._max_time * _OVERRUN) / 2
        for _ in range(max(_FEWEST_IN_A_ROW, self._count)):
            self._unmatched.append(await self._timed())
            if self._measuring_s >= until_s:
                break

    async def _timed(self) -> Pair:
        began = time.monotonic()
        pair = await self._measure()
        self._measuring_s += time.monotonic() - began
        return pair


def _mean(one: Mapping[str, float], other: Mapping[str, float]) -> Mapping[str, float]:
    return {name: math.sqrt(one[name] * other[name]) for name in one if name in other}
