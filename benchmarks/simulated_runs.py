"""Measure how often `compare` is wrong on simulated runs. The result is the same on any host.

python benchmarks/simulated_runs.py [TRIALS]
"""

import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np

from edge_harness.results.compare.comparer import compare
from edge_harness.results.compare.runs import gather
from edge_harness.results.history.reading import Entry, Samples

METRICS, SAMPLES = 50, 6
SLOWDOWN, THRESHOLD = 0.15, 0.05
_START = datetime(2026, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Rates:
    false_alarms: float
    """The share of unchanged runs in which any metric regressed."""
    rates_caught: float
    times_caught: float


def simulate(trials, within=0.03, between=0.02, earlier=20, shared=False, seed=0):
    """Return the error rates of `compare`. With `shared`, all metrics of a run drift together.

    Half of the metrics are rates and half are times. Each trial draws a history, then compares an
    unchanged run and a slower run with it. Verdicts are per metric, so all metrics are slowed.
    """
    random = np.random.default_rng(seed)
    signs = np.resize([-1, 1], METRICS)
    slower = 1 + SLOWDOWN * signs
    totals = np.zeros(3)
    for _ in range(trials):
        drift = random.normal(0, between, (earlier + 2, 1 if shared else METRICS))
        levels = 100 * (1 + (drift * signs if shared else drift))
        levels[-1] *= slower
        values = levels[..., None] * random.normal(1, within, (*levels.shape, SAMPLES))
        *history, unchanged, slowed = gather(map(_entry, range(len(values)), values.tolist()))
        verdicts = [
            [each.verdict == "regressed" for each in compare(history, [run], THRESHOLD)]
            for run in (unchanged, slowed)
        ]
        totals += [any(verdicts[0]), np.mean(verdicts[1][::2]), np.mean(verdicts[1][1::2])]
    return Rates(*totals / trials)


def _entry(day, values):
    metrics = {
        str(index): Samples("s", "lower", each) if index % 2 else Samples("tok/s", "higher", each)
        for index, each in enumerate(values)
    }
    when = _START + timedelta(days=day)
    return Entry(1, "benchmark", str(day), when, "h", "r", "m", "sweep", "passed", metrics=metrics)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1000
    print("within  between  earlier runs  false alarms  rates caught  times caught")
    for case in (
        (0.03, 0.02, 20, False),
        (0.03, 0.02, 20, True),
        (0.10, 0.02, 20, False),
        (0.10, 0.10, 20, False),
        (0.03, 0.02, 5, False),
        (0.10, 0.10, 5, True),
    ):
        rates = simulate(count, *case)
        print(
            "{:6.0%}  {:7.0%}  {:12}".format(*case),
            *(f"{rate:13.2%}" for rate in vars(rates).values()),
            " (a run moves all its metrics together)" * case[3],
            flush=True,
        )
