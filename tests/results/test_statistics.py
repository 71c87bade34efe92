import math

from edge_harness.results.compare.statistics import Estimate, median_with_interval


def test_the_interval_of_a_hundred_samples_runs_from_the_40th_to_the_61st():
    assert median_with_interval(range(100, 0, -1)) == Estimate(50.5, 40, 61)


def test_five_samples_cannot_bound_a_median():
    assert median_with_interval([1, 2, 3, 4, 5]) == Estimate(3, -math.inf, math.inf)
