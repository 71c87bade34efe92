"""`compare` on a noisy host: short histories, lucky runs, groups of runs and slow drift."""

import pytest

from ..support.commands import harness
from ..support.histories import SETUP, sweep, sweeps, write
from .test_compare import STEADY, compare_runs, regressions, verdict

NOISY = [100, 116, 88, 109, 84, 113, 92, 103]


def in_turn(a, b):
    """Return the runs of the variants A and B, taken in turn."""
    levels = [each for pair in zip(a, b, strict=True) for each in zip("AB", pair, strict=True)]
    return [
        sweep(day, level, params={**SETUP, "variant": name})
        for day, (name, level) in enumerate(levels)
    ]


@pytest.mark.parametrize("earlier", [[100], [100, 100]])
@pytest.mark.parametrize("level", [50, 100, 200])
def test_tight_samples_do_not_stand_in_for_the_noise_between_runs(earlier, level):
    comparison, status = compare_runs(sweeps(*earlier, level, noise=0.001))

    assert (comparison["verdict"], comparison["reason_code"]) == ("inconclusive", "too_few_runs")
    assert (comparison["ratio"], status) == (pytest.approx(level / 100, rel=0.01), 0)
    assert "three earlier runs" in harness("compare").stderr


def test_a_collapse_counts_even_after_one_run():
    assert verdict(sweeps(100, 20)) == "regressed"


def test_a_lucky_first_run_never_turns_the_series_red():
    levels = [160, *STEADY * 4]
    for count in (2, 3, 4, 8, 12, 21, 22, 33):
        assert regressions(sweeps(*levels[:count])) == [], count
    assert verdict(sweeps(*levels, 85)) == "regressed"


def test_a_noisy_host_is_told_what_could_be_detected():
    comparison, _ = compare_runs(sweeps(*NOISY, 85))
    said = harness("compare").stderr

    assert (comparison["verdict"], comparison["reason_code"]) == ("inconclusive", "too_noisy")
    assert f"{1 / (1 - comparison['detectable']):.2f} times slower to be detected" in said
    assert '"edge-harness ab"' in said
    limit = comparison["base"] * (1 - comparison["detectable"])
    assert verdict(sweeps(*NOISY, limit * 0.97)) == "regressed"
    assert verdict(sweeps(*NOISY, limit * 1.03)) == "inconclusive"


@pytest.mark.parametrize("operands", [("variant:A", "variant:B"), ("a.jsonl", "b.jsonl")])
@pytest.mark.parametrize(
    ("b", "expected"), [([80, 84, 77, 92], "regressed"), ([101, 95, 106, 92], "inconclusive")]
)
def test_all_runs_of_each_side_count(operands, b, expected):
    runs = in_turn([103, 108, 104, 97], b)
    write(runs[::2], "a.jsonl")
    write(runs[1::2], "b.jsonl")
    comparison, _ = compare_runs(runs, *operands)

    assert comparison["verdict"] == expected
    assert (comparison["base_runs"], comparison["new_runs"]) == (4, 4)
    assert comparison["ratio"] == pytest.approx(sum(b) / 412, rel=0.01)


def test_good_older_runs_do_not_hide_a_regression_in_the_latest():
    runs = in_turn(STEADY, [*STEADY[:-1], 80])
    assert verdict(runs, "variant:A", "variant:B") == "regressed"


def test_a_slow_drift_is_a_regression_until_it_is_fixed_or_accepted():
    drifting = sweeps(*(100 * 0.998**day for day in range(60)))
    comparison, status = compare_runs(drifting)

    assert (comparison["verdict"], comparison["reason_code"], status) == ("regressed", "drift", 3)
    assert (comparison["base_run"], comparison["ratio"]) == ("run-0", pytest.approx(0.9, abs=0.01))
    assert regressions([*drifting, sweep(60, 100, name="soak")]) == ["sweep"]
    assert regressions([*drifting, sweep(60, 100)]) == []
    assert regressions(drifting, "--baseline", "run-59") == []


@pytest.mark.parametrize("levels", [NOISY * 7, [100 * 1.002**day for day in range(60)]])
def test_noise_and_slow_gains_are_no_drift(levels):
    assert regressions(sweeps(*levels)) == []


@pytest.mark.parametrize(
    ("given", "share", "said"), [("5%", 0.05, None), ("5", 0.05, "5%"), ("0.5", 0.5, "50%")]
)
def test_it_says_how_it_read_a_bare_threshold(given, share, said):
    write(sweeps(100, 100))
    ran = harness("compare", "--threshold", given)

    assert ran.json["threshold"] == share
    assert f"is read as {said}." in ran.stderr if said else "is read as" not in ran.stderr
