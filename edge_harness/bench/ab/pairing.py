"""Measure two sides in pairs, each pair in random order, so that drift affects both alike."""

import asyncio
import itertools
import logging
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field

from .load_order import BothLoadOrders, Pair
from .sequential import CONFIDENCE, Better, PairedVerdict, Ratio, paired_ratio

_log = logging.getLogger(__name__)

Measure = Callable[[int], Awaitable[Mapping[str, float]]]
"""One short measurement. It gets the pair's number, so that both sides can use the same input."""

_PAIRS_BEFORE_A_REGRESSION_STOPS = 30  # So that large changes in the other metrics are seen too.
_GROWTH_BETWEEN_LOOKS = 1.05
_PROGRESS_S = 10.0


@dataclass
class Pairs:
    """The measurements so far. For each metric, `a` and `b` have the values in the same order."""

    metrics: Mapping[str, Better]
    explaining: Collection[str] = ()
    """The metrics that the test does not wait for."""
    a: dict[str, list[float]] = field(default_factory=dict)
    b: dict[str, list[float]] = field(default_factory=dict)
    count: int = 0
    seconds: float = 0.0

    def add(self, a: Mapping[str, float], b: Mapping[str, float]) -> None:
        """Add a pair. A metric that one side did not measure is left out on both."""
        self.count += 1
        for name in self.metrics:
            if name in a and name in b:
                self.a.setdefault(name, []).append(a[name])
                self.b.setdefault(name, []).append(b[name])

    def ratio(self, metric: str) -> Ratio:
        """Return B divided by A, with its interval."""
        return paired_ratio(self.a[metric], self.b[metric], len(self.metrics))

    def verdicts(self, threshold: float) -> dict[str, PairedVerdict]:
        return {name: self.ratio(name).verdict(self.metrics[name], threshold) for name in self.a}

    def is_decided(self, threshold: float) -> bool:
        verdicts = [
            it for name, it in self.verdicts(threshold).items() if name not in self.explaining
        ]
        if "regressed" in verdicts and self.count >= _PAIRS_BEFORE_A_REGRESSION_STOPS:
            return True
        return bool(verdicts) and "inconclusive" not in verdicts

    def describe(self, metric: str) -> str:
        """Return a line with the metric's ratio and interval, and the medians of B and A."""
        ratio = self.ratio(metric)
        a, b = (statistics.median(side[metric]) for side in (self.a, self.b))
        interval = f"{CONFIDENCE:.0%} interval {ratio.low:.3f} to {ratio.high:.3f}, "
        return (
            f"{ratio.value:.3f}x ({interval if ratio.low else ''}{len(self.a[metric])} pairs): "
            f"{metric} {b:.4g} against {a:.4g}"
        )


async def measure_pairs(
    a: Measure,
    b: Measure,
    metrics: Mapping[str, Better],
    *,
    explaining: Collection[str] = (),
    threshold: float | None = None,
    max_time: float = 300,
    max_pairs: int | None = None,
    warm_up: int = 2,
    settle_s: float = 0,
    seed: int | None = None,
    swap: Callable[[], Awaitable[None]] | None = None,
) -> Pairs:
    """Measure pairs until `max_time` or `max_pairs`, or until the test decides at `threshold`.

    The first `warm_up` pairs are not kept. `settle_s` is a pause before each measurement, for the
    other side's threads to stop spinning. An interval needs about a dozen pairs. `swap` reloads
    the sides in the opposite order, and each pair is then the mean of one from each order.
    """
    shuffler, numbers = random.Random(seed), itertools.count()

    async def pair() -> Pair:
        number, values = next(numbers), {}
        for side in shuffler.sample((0, 1), 2):
            await asyncio.sleep(settle_s)
            values[side] = await (a, b)[side](number)
        return values[0], values[1]

    async def warm() -> None:
        for _ in range(warm_up):
            await pair()

    async def swap_and_warm() -> None:
        assert swap
        await swap()
        await warm()

    await warm()
    orders = BothLoadOrders(pair, swap_and_warm, max_time)
    pairs, began, next_look, shown_s = Pairs(metrics, explaining), time.monotonic(), 0.0, 0.0
    while pairs.seconds < max_time and pairs.count != max_pairs:
        pairs.add(*await (orders.next() if swap else pair()))
        pairs.seconds = time.monotonic() - began - orders.loading_s
        if threshold is not None and pairs.count >= next_look:
            next_look = pairs.count * _GROWTH_BETWEEN_LOOKS
            if pairs.is_decided(threshold):
                break
        if pairs.seconds - shown_s >= _PROGRESS_S:
            shown_s = pairs.seconds
            _log.info("  after %.0f s: %s", shown_s, "; ".join(map(pairs.describe, pairs.a)))
    return pairs
