"""Measure how often `ab` is wrong on a simulated noisy host, and `compare` on the same work.

python benchmarks/simulated_pairs.py [TRIALS]
"""

import asyncio
import math
import random
import statistics
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta

from edge_harness.bench.ab.pairing import measure_pairs
from edge_harness.results.compare.runs import gather, latest
from edge_harness.results.compare.sides import Side, compare_sides
from edge_harness.results.history.reading import Entry, Samples

METRICS = {"ttft_s": "lower", "decode_tok_s": "higher"}
MAX_PAIRS = 600  # The default --max-time of 300 s, at 0.25 s for a measurement.
RUNS = 10
NOISE = WANDER = DECLINE = 0.10
_MEMORY = math.exp(-1 / 120)  # The host forgets its speed in about 30 s.
_START = datetime(2026, 1, 1, tzinfo=UTC)


class NoisyHost:
    """A host whose speed wanders and steadily declines. Each measurement adds its own noise."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._wander, self._decline = self._random.gauss(0, WANDER), 0.0

    def measure(self, slowdown):
        """Return one measurement. A slowdown lengthens only the time to the first token."""
        gauss = self._random.gauss
        self._wander = _MEMORY * self._wander + gauss(0, WANDER * math.sqrt(1 - _MEMORY**2))
        self._decline += DECLINE / (2 * MAX_PAIRS)
        first, each = (math.exp(self._wander + self._decline + gauss(0, NOISE)) for _ in METRICS)
        return {"ttft_s": first * (1 + slowdown), "decode_tok_s": 1 / each}


def run_ab(slowdown, threshold, seed):
    """Return the verdicts of one A/B test, and its number of pairs."""
    host = NoisyHost(seed)

    async def a(_):
        return host.measure(0)

    async def b(_):
        return host.measure(slowdown)

    limits = {"threshold": threshold, "max_time": math.inf, "max_pairs": MAX_PAIRS}
    pairs = asyncio.run(measure_pairs(a, b, METRICS, **limits, seed=seed))
    return set(pairs.verdicts(threshold).values()), pairs.count


def run_compare(slowdown, threshold, seed):
    """Return the verdicts of `compare` when the measurements are whole runs, in turn."""
    host, entries = NoisyHost(seed), []
    for number in range(2 * RUNS):
        values = [host.measure(slowdown * (number % 2)) for _ in range(MAX_PAIRS // RUNS)]
        metrics = {
            name: Samples("", better, [each[name] for each in values])
            for name, better in METRICS.items()
        }
        identity = "benchmark", str(number), _START + timedelta(hours=number), "h", "r", "m"
        entries.append(Entry(1, *identity, "sweep", "passed", metrics=metrics))
    a, b = gather(entries[::2]), gather(entries[1::2])
    base = Side(a, latest(a), is_group=True)
    found = compare_sides(base, latest(b), threshold, may_differ=True, older_new=b)
    return {each.verdict for each in found}, MAX_PAIRS


def simulate(run, slowdown, threshold, trials):
    """Return the share of the trials that had each verdict, and the median number of pairs."""
    results = [run(slowdown, threshold, seed) for seed in range(trials)]
    counts = Counter(verdict for verdicts, _ in results for verdict in verdicts)
    shares = Counter({verdict: count / trials for verdict, count in counts.items()})
    return shares, statistics.median(pairs for _, pairs in results)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 500
    print("slowdown  threshold  command  regressed  improved  inconclusive  pairs")
    for case in ((0, 0.05), (0.10, 0.05), (0.05, 0.02), (0, 0.02)):
        for name, run in {"ab": run_ab, "compare": run_compare}.items():
            shares, pairs = simulate(run, *case, count)
            print(
                "{:8.0%}  {:9.0%}".format(*case),
                f" {name:7}  {shares['regressed']:9.1%}  {shares['improved']:8.1%} ",
                f"{shares['inconclusive']:12.1%}  {pairs:5.0f}",
                flush=True,
            )
