"""The interval of the share of the reference's score that a model keeps."""

import numpy as np
import pytest

from edge_harness.tasks.inference.accuracy import Grade, PairedScores


def scores_of(grades, unseen_loss=1):
    scores = PairedScores(unseen_loss)
    for grade in grades:
        scores.add(Grade(*grade))
    return scores


@pytest.mark.parametrize("count", [20, 100, 500])
@pytest.mark.parametrize(("lost", "gained"), [(0.005, 0), (0.03, 0.02), (0.1, 0), (0.4, 0.05)])
def test_the_interval_holds_the_true_ratio_19_times_in_20(count, lost, gained):
    """The reference is right on 75% of the samples. Each side may miss 2.5% of the time."""
    chances, random = [0.75 - lost, lost, gained, 0.25 - gained], np.random.default_rng(0)
    truth, misses = (0.75 - lost + gained) / 0.75, np.zeros(2)
    for both, only_theirs, only_ours, _ in random.multinomial(count, chances, 2000):
        ours, theirs = both + only_ours, both + only_theirs
        low, high = PairedScores(1, count, count, ours, theirs, ours, theirs, both).interval()
        misses += (low > truth, high < truth)

    assert max(misses) / 2000 < 0.03


def test_without_a_difference_it_is_as_wide_as_wilsons():
    assert scores_of([(1, 1)] * 400).interval()[0] == pytest.approx(400 / (400 + 1.96**2), abs=1e-4)


@pytest.mark.parametrize("limit", [0.9, 0.99])
def test_the_count_to_decide_is_the_first_that_does(limit):
    twenty = [(1, 1)] * 19 + [(0, 1)]
    repeats = scores_of(twenty).count_to_decide(limit) / 20

    low, high = scores_of(twenty * int(repeats)).interval()
    assert low < limit < high
    low, high = scores_of(twenty * (int(repeats) + 1)).interval()
    assert not low < limit < high


def test_one_large_loss_makes_the_interval_allow_for_others():
    assert scores_of([(1,)] * 100, unseen_loss=0.25).interval()[0] > 0.99
    assert scores_of([(1,)] * 99 + [(0,)], 0.25) == scores_of([(1,)] * 99 + [(0,)], 1)
