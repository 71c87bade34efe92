import math

import pytest

from edge_harness.bench.capacity import Capacity, Level
from edge_harness.bench.cells import Cell
from edge_harness.bench.limits import LimitCheck, check_limit
from edge_harness.bench.sweep import CellRuns
from edge_harness.config.limits import limit_texts, parse_limit

SAMPLES = [1, 2, 3, 4, 90]


@pytest.mark.parametrize(
    ("text", "value", "ok"),
    [
        ("x<3", 3, False),
        ("x<=3", 3, True),
        (" x.median  >  3 ", 3, False),
        ("x>=3e0", 3, True),
        ("x.mean<20.5", 20, True),
        ("x.min>-1", 1, True),
        ("x.max<90", 90, False),
        ("x.p75<5", 4, True),
        ("x.p87.5<5", 47, False),
        ("x.p100<91", 90, True),
        ("x_bytes<1KiB", 3, True),
    ],
)
def test_a_limit_compares_its_statistic(text, value, ok):
    check = check_limit(parse_limit(text), SAMPLES)
    assert (check.value, check.ok) == (value, ok)


@pytest.mark.parametrize("samples", [[], [1, math.nan], [-math.inf]], ids=str)
def test_a_limit_without_a_value_does_not_pass(samples):
    assert check_limit(parse_limit("x<5"), samples) == LimitCheck("x<5", None, None)


@pytest.mark.parametrize("text", ["x", "x<", "<1", "x=1", "x=>1", "1<x<2", "x<5ms", "x<nan", 3])
def test_a_malformed_limit_is_refused(text):
    with pytest.raises(ValueError, match=r"such as|in quotes|text"):
        limit_texts(text)


def test_a_limit_can_name_a_test_and_a_metric_with_dots():
    limit = parse_limit("mine.search:cache.hits.p5>1")
    assert (limit.test, limit.metric, limit.statistic) == ("mine.search", "cache.hits", "p5")


@pytest.mark.parametrize("ceiling", [1, 5, 16, 100])
def test_the_search_finds_every_capacity_in_few_steps(ceiling):
    for truth in range(ceiling + 2):
        capacity = Capacity(Cell(1, 1, 0, ceiling), [])
        while number := capacity.next_concurrency():
            check = LimitCheck("x<1", 1, number <= truth)
            capacity.levels[number] = Level(CellRuns(capacity.cell), [check])

        assert capacity.highest_within == min(truth, ceiling)
        assert capacity.to_json()["is_lower_bound"] == (truth >= ceiling)
        assert len(capacity.levels) <= 2 * ceiling.bit_length()
