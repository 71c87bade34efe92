import math

import pytest

from edge_harness.tasks.text.parity.agreement import Agreement, Bound, compare


def test_a_divergence_shows_eight_ids_from_each_side():
    ours = list(range(20))
    seen = compare("p", ours, [*ours[:5], 99, *ours[6:]])
    assert (seen.first_divergence, seen.agreeing_prefix) == (5, 5)
    assert (seen.ours, seen.theirs) == (ours[5:13], [99, *ours[6:13]])


def test_a_shorter_output_diverges_where_it_ends():
    assert compare("p", [1, 2], [1, 2, 3]).first_divergence == 2
    assert compare("p", [1, 2], [1, 2]).first_divergence is None


@pytest.mark.parametrize(
    ("gaps", "breach"),
    [
        ([[0, 0, 0, 1], [0, 0, 0, 0]], None),
        ([[0.1, 0.1, 0.1, 0], [0.1, 0.1, 0, 0]], "top-1 agreement"),
        ([[0, 0, 1.5, 1.5], [0, 0, 1.5, 1.5]], "the mean logit margin"),
        ([[0, 0, 1.9, 1.9], [0, 0, 0, 0]], "worst prompt"),
        ([[0, 0, 0, 2.5], [0, 0, 0, 0]], "largest logit margin"),
        ([[0, 0, math.nan, 0], [0, 0, 0, 0]], "mean logit margin is inf"),
    ],
)
def test_each_part_of_a_bound_can_fail(gaps, breach):
    bound = Bound(least_top_choice=0.5, mean_gap=0.5, prompt_gap=0.8, largest_gap=2)
    breaches = Agreement.of("reference", gaps, [], bound).breaches()
    assert breach in breaches[0] if breach else not breaches
