"""The measure of a difference, its description, and the search for a small remedy."""

import math

import numpy as np
import pytest

from edge_harness.tasks.graph.diagnosis.difference import describe, snr_db
from edge_harness.tasks.graph.diagnosis.remedy import smallest
from edge_harness.worker.runtimes.ort import reproduce

RIGHT = np.random.default_rng(0).normal(size=(4, 80, 8)).astype(np.float32)
LOWEST = np.finfo(np.float32).min


def wrong_from(index):
    return np.where(np.arange(80)[:, None] >= index, RIGHT[::-1] / 3, RIGHT)


@pytest.mark.parametrize(
    ("seen", "said"),
    [
        (np.clip(RIGHT, -1, 1), "Saturated range: its output stays between -1 and 1"),
        (RIGHT + 0.5, "off by +0.5"),
        (RIGHT[..., ::-1], "wrong order"),
        (wrong_from(64), "wrong only at indices 64 to 79 of axis 1"),
        (wrong_from(0), "differs by up to"),
        (RIGHT * 0, "all zeros"),
        (RIGHT[:2], "shape [2, 80, 8], not [4, 80, 8]"),
        (np.where(RIGHT > 2, np.inf, RIGHT), "are infinite"),
    ],
)
def test_the_words_fit_the_numbers(seen, said):
    assert said in describe(seen, RIGHT, [RIGHT], in_float16=True)


def test_large_values_are_an_overflow_only_in_float16():
    seen, right = np.float32([np.inf, 1]), np.float32([1e5, 1])
    assert describe(seen, right, [], in_float16=True).startswith("Overflow in float16")
    assert "float16" not in describe(seen, right, [], in_float16=False)


@pytest.mark.parametrize("measure", [snr_db, reproduce.snr_db])
def test_a_mask_neither_hides_an_error_nor_counts_as_one(measure):
    right = np.float32([1, -1, LOWEST, -np.inf])
    assert measure(np.float32([1.1, -1.1, LOWEST, -np.inf]), right) == pytest.approx(20, abs=0.01)
    assert measure(np.float32([1, -1, -65504, -65504]), right) > 150
    assert not measure(np.float32([1, -1, 0, -np.inf]), right) > 3
    assert not measure(np.float32([1, np.nan, LOWEST, -np.inf]), right) > -math.inf


@pytest.mark.parametrize(
    ("needed", "found"), [({0}, [0]), ({1, 5}, [1, 5]), ({11}, [*range(12)]), ({99}, None)]
)
async def test_the_remedy_is_the_shortest_that_works(needed, found):
    async def works(chosen):
        return needed <= set(chosen)

    assert await smallest(list(range(20)), 2, works) == found
