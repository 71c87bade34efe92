import math

import pytest

from edge_harness.tasks.text.parity.agreement import SOURCE_BOUNDS, Agreement, Bound, compare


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


@pytest.mark.parametrize(("margins", "breaches"), [([12, 0, 3, 0, 1, 2], 0), ([9] * 6, 1)])
def test_a_short_wrong_stretch_is_not_averaged_away_in_int4(margins, breaches):
    gaps = [[0] * 128] * 11 + [[0] * 60 + margins + [0] * 62]
    assert len(Agreement.of("reference", gaps, [], SOURCE_BOUNDS["int4"]).breaches()) == breaches


@pytest.mark.parametrize(
    ("precision", "honest", "wrong"),
    [
        ("float32", [0.005, 0], [0.1, 0]),
        ("bfloat16", [0.25, 0.125], [0.5] * 4),
        ("int4", [11.8, 2], [10] * 4),
    ],
)
def test_a_short_request_may_have_near_ties_but_no_wrong_stretch(precision, honest, wrong):
    bound = SOURCE_BOUNDS[precision].for_short_requests()
    assert not Agreement.of("reference", [honest], [], bound).breaches()
    assert Agreement.of("reference", [wrong], [], bound).breaches()
