"""Paired measurements and their sequential test."""

import asyncio
import math

import numpy as np
import pytest

from benchmarks.simulated_pairs import run_ab, simulate
from edge_harness.bench.ab.pairing import measure_pairs
from edge_harness.bench.ab.sequential import Ratio, paired_ratio


@pytest.mark.parametrize(
    ("slowdown", "threshold", "regressed"), [(0, 0.05, 0), (0.1, 0.05, 1), (0.05, 0.02, 1)]
)
def test_the_verdicts_in_a_short_seeded_simulation(slowdown, threshold, regressed):
    shares, _ = simulate(run_ab, slowdown, threshold, trials=10)
    assert (shares["regressed"], shares["improved"]) == (regressed, 0)


def test_each_pair_has_one_input_and_a_random_order():
    calls = []

    def side(name):
        async def measure(number):
            calls.append((name, number))
            return {"s": number + 1}

        return measure

    pairs = asyncio.run(measure_pairs(side("a"), side("b"), {"s": "lower"}, max_pairs=40, seed=0))

    firsts, seconds = calls[::2], calls[1::2]
    assert [number for _, number in firsts] == [number for _, number in seconds] == [*range(42)]
    assert 10 < sum(name == "a" for name, _ in firsts) < 32
    assert pairs.a["s"] == pairs.b["s"] == [*range(3, 43)], "The warm-up was kept."


@pytest.mark.parametrize(("slowdown", "verdict"), [(1, "unchanged"), (1.1, "regressed")])
def test_the_cost_of_loading_first_neither_makes_a_change_nor_hides_one(slowdown, verdict):
    load_order, noise = ["a", "b"], np.random.default_rng(0)

    def side(name, seconds):
        async def measure(_):
            return {"s": seconds * (1.1 if load_order[0] == name else 1) * noise.lognormal(0, 0.03)}

        return measure

    async def swap():
        load_order.reverse()

    sides = side("a", 1), side("b", slowdown)
    pairs = asyncio.run(measure_pairs(*sides, {"s": "lower"}, threshold=0.05, swap=swap, seed=0))

    assert pairs.verdicts(0.05) == {"s": verdict}
    assert pairs.ratio("s").value == pytest.approx(slowdown, rel=0.02)


def test_stalls_neither_move_the_ratio_nor_hide_a_change():
    a, b = np.random.default_rng(0).lognormal(0, 0.02, (2, 100))
    a[::20] *= 1000
    ratio = paired_ratio(a, b * 1.1)

    assert 1.07 < ratio.low < 1.1 < ratio.high < 1.13


def test_a_few_pairs_give_no_interval_however_clear_they_are():
    ratio = paired_ratio([1] * 10, [100] * 10)
    assert (ratio.low, ratio.high) == (0, math.inf)
    assert paired_ratio([1] * 13, [100] * 13).low > 90


@pytest.mark.parametrize(
    ("ratio", "for_a_time", "for_a_rate"),
    [
        (Ratio(1.08, 1.03, 1.13), "regressed", "improved"),
        (Ratio(0.92, 0.87, 0.97), "improved", "regressed"),
        (Ratio(1.08, 1.01, 1.15), "inconclusive", "inconclusive"),
        (Ratio(1.00, 0.90, 1.04), "inconclusive", "inconclusive"),
        (Ratio(1.04, 1.03, 1.05), "unchanged", "unchanged"),
    ],
)
def test_the_verdict_of_an_interval(ratio, for_a_time, for_a_rate):
    assert (ratio.verdict("lower", 0.05), ratio.verdict("higher", 0.05)) == (for_a_time, for_a_rate)
