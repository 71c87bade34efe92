import random

import pytest

from benchmarks.simulated_runs import simulate
from edge_harness.backends.server.discovery import UNNAMED_MODEL
from edge_harness.config.settings import CRITERIA
from edge_harness.planning import planner

from ..support.commands import harness, read_history
from ..support.histories import (
    CLEAN,
    DIRTY,
    SETUP,
    acceptance,
    rate,
    record,
    samples,
    sweep,
    sweeps,
    write,
)

STEADY = [100, 101, 99, 100, 102, 99, 100, 101]
FAILED = {"outcome": "failed", "reason": "it diverged"}


def compare_runs(records, *options):
    """The only comparison, and the exit status."""
    write(records)
    ran = harness("compare", *options)
    (comparison,) = ran.json["comparisons"]
    return comparison, ran.status


def verdict(records, *options):
    return compare_runs(records, *options)[0]["verdict"]


def regressions(records, *options):
    write(records)
    comparisons = harness("compare", *options).json["comparisons"]
    return [each["name"] for each in comparisons if each["verdict"] == "regressed"]


def test_the_error_rates_in_a_seeded_simulation():
    rates = simulate(trials=100)
    assert rates.false_alarms <= 0.01
    assert min(rates.rates_caught, rates.times_caught) >= 0.95


@pytest.mark.parametrize("earlier", [STEADY[:5], STEADY])
@pytest.mark.parametrize(
    ("level", "expected", "status"),
    [(80, "regressed", 3), (125, "improved", 0), (100, "unchanged", 0), (97, "unchanged", 0)],
)
def test_a_verdict_with_its_ratio(earlier, level, expected, status):
    comparison, exit_status = compare_runs(sweeps(*earlier, level))

    assert (comparison["verdict"], exit_status) == (expected, status)
    low, high = comparison["interval"]
    assert low < level / 100 < high
    assert comparison["ratio"] == pytest.approx(level / 100, rel=0.02)


def test_a_longer_time_is_the_worse_one():
    times = [{"s": rate(samples(level), unit="s", better="lower")} for level in (1, 1, 1, 1.3)]
    assert verdict([record(day, metrics=it) for day, it in enumerate(times)]) == "regressed"


@pytest.mark.parametrize(
    ("threshold", "expected"), [("5%", "unchanged"), ("2", "regressed"), ("0.02", "regressed")]
)
def test_significance_is_not_enough_without_the_threshold(threshold, expected):
    assert verdict(sweeps(*[100] * 12, 97, noise=0.001), "--threshold", threshold) == expected


@pytest.mark.parametrize("runs", [sweeps(100, 50, count=3), sweeps(100, 90, noise=0.2), sweeps(9)])
def test_too_few_or_too_noisy_samples_fail_only_under_strict(runs):
    comparison, status = compare_runs(runs)
    assert (comparison["verdict"], status) == ("inconclusive", 0)
    assert compare_runs(runs, "--strict")[1] == 3


def test_the_spread_between_runs_outweighs_tight_samples():
    jumpy = [100, 104, 96, 107, 94, 108, 93, 103, 91, 106]
    assert verdict(sweeps(*jumpy, 88)) == "inconclusive"
    assert verdict(sweeps(*STEADY, 88)) == "regressed"


def test_single_samples_are_compared_using_the_spread_between_runs():
    assert verdict(sweeps(*STEADY, 80, count=1)) == "regressed"
    assert verdict(sweeps(100, 80, count=1)) == "inconclusive"


def test_more_metrics_widen_each_interval():
    others = [each for host in "abcdefgh" for each in sweeps(100, 100, host=f"z{host}")]
    alone = compare_runs(sweeps(*STEADY, 90))[0]["interval"]
    write(sweeps(*STEADY, 90) + others)
    among = harness("compare").json["comparisons"][0]["interval"]
    assert among[0] < alone[0] < alone[1] < among[1]


def test_one_stalled_sample_does_not_blind_later_comparisons():
    stalled = sweep(8, 100, metrics={"decode_tok_s": rate([100, 101, 99, 100, 100, 2])})
    assert verdict([*sweeps(*STEADY), stalled, sweep(9, 88)]) == "regressed"


@pytest.mark.parametrize(
    ("base", "new", "reason"),
    [
        ({}, {"window": DIRTY}, "dirty (another process"),
        ({}, {"window": DIRTY, "outcome": "failed"}, "dirty"),
        ({"window": DIRTY}, {}, "earlier window was dirty"),
        ({"window": None}, {}, "gated"),
        ({}, {"metrics": {"decode_tok_s": rate(samples(50), definition="x")}}, "definition"),
        ({}, {"metrics": {"decode_tok_s": rate(samples(50), unit="tok/min")}}, "definition"),
    ],
)
def test_unlike_metrics_are_incomparable(base, new, reason):
    runs = [sweep(0, 100, **base), sweep(1, 50, **new)]
    comparison, status = compare_runs(runs)

    assert (comparison["verdict"], comparison["ratio"], status) == ("incomparable", None, 0)
    assert reason in comparison["reason"]
    assert compare_runs(runs, "--strict")[1] == 3


def test_a_dirty_run_is_left_out_of_the_baseline():
    comparison, _ = compare_runs([*sweeps(*STEADY), sweep(8, 40, window=DIRTY), sweep(9, 100)])
    assert (comparison["verdict"], comparison["base_run"]) == ("unchanged", "run-7")


@pytest.mark.parametrize(
    ("later", "options", "expected"),
    [
        ([80] * 30, [], "regressed"),
        ([80, 80, 100], [], "unchanged"),
        ([80, 80, 80], ["--baseline", "run-9"], "unchanged"),
        ([80], ["--baseline", "run-8"], "unchanged"),
        ([80, 80, 60], ["--baseline", "run-8"], "regressed"),
        ([130, 130, 130], [], "unchanged"),
        ([130, 130, 100], [], "regressed"),
        ([130, 100], [], "unchanged"),
    ],
)
def test_a_baseline_stays_until_it_is_accepted_or_beaten_twice(later, options, expected):
    runs = sweeps(*STEADY, *later)
    random.Random(0).shuffle(runs)  # As after a merge.
    assert verdict(runs, *options) == expected


def test_noise_does_not_clear_a_proven_slowdown():
    noisy = sweep(9, 80, metrics={"decode_tok_s": rate([40, 120, 80, 60, 100, 80])})
    assert verdict([*sweeps(*STEADY), noisy]) == "inconclusive"
    assert verdict([*sweeps(*STEADY, 80), noisy]) == "regressed"


@pytest.mark.parametrize("values", [[None], [], [1e308] * 6])
def test_metrics_that_give_no_ratio_break_nothing(values):
    odd = [record(day, window=CLEAN, metrics={"decode_tok_s": rate(values)}) for day in (1, 3)]
    for runs in ([sweep(0, 1), *odd], [*odd, sweep(4, 1)]):
        write(runs)
        assert harness("compare").status == harness("report").status == 0


@pytest.mark.parametrize("values", [[0] * 6, [0], [-1, -2]])
def test_a_speed_that_falls_to_zero_stays_regressed_until_it_recovers_or_is_accepted(values):
    zero = record(1, window=CLEAN, metrics={"decode_tok_s": rate(values)})
    comparison, status = compare_runs([sweep(0, 100), zero])
    assert (comparison["verdict"], comparison["ratio"], status) == ("regressed", 0, 3)
    assert "-100.0%" in harness("compare").stderr
    assert harness("report").json["headline"].endswith("1 regression")

    write([sweep(0, 100), zero, sweep(2, 100, name="other")])
    assert (harness("compare").status, harness("compare", "--baseline=run-1").status) == (3, 0)
    assert regressions([sweep(0, 100), zero, sweep(2, 100)]) == []
    assert verdict([zero, sweep(2, 100)]) == "inconclusive"


def test_a_cost_that_falls_to_zero_is_not_a_regression():
    errors = [{"errors": {"unit": "", "better": "lower", "values": [it] * 6}} for it in (3, 0)]
    assert verdict([record(day, metrics=it) for day, it in enumerate(errors)]) == "inconclusive"


@pytest.mark.parametrize(
    ("parity", "expected"), [(FAILED, ["parity"]), ({"outcome": "skipped"}, ["parity"]), (None, [])]
)
def test_a_criterion_that_stops_passing_regresses_unless_deselected(parity, expected):
    later = [each for day in (1, 2) for each in acceptance(day, criteria={"parity": parity})]
    records = [*acceptance(0), *later, sweep(3, 100)]

    assert regressions(records) == expected
    assert regressions(records, "--baseline", "run-1") == []
    assert regressions(later) == []


def test_a_benchmark_that_breaks_regresses():
    assert regressions([sweep(0, 100), record(1, window=CLEAN, **FAILED)]) == ["sweep"]
    assert regressions([sweep(0, 100), record(1, window=DIRTY, **FAILED)]) == []


def test_it_shows_what_changed_since_the_last_good_run():
    def under(driver, day, level):
        return sweep(day, level, environment={"versions": {"driver": driver}, "command": [day]})

    good = [under("1.0", day, 100) for day in (-2, -1, 0)]
    write([*good, under("2.0", 1, 70), under("2.0", 2, 70)])
    ran = harness("compare")

    changes = [{"key": "versions.driver", "before": "1.0", "after": "2.0"}]
    assert ran.json["comparisons"][0]["changes"] == changes
    assert "changed since run-0: versions.driver: 1.0 → 2.0" in ran.stderr
    assert "--baseline run-2" in ran.stderr


@pytest.mark.parametrize(
    ("operands", "ratio"),
    [(["run-0"], 0.6), (["run-0", "run-1"], 0.8), (["run-2", "-1"], 4 / 3), (["old.jsonl"], 0.5)],
)
def test_named_runs_and_files(operands, ratio):
    write([sweep(-9, 120)], "old.jsonl")
    assert compare_runs(sweeps(100, 80, 60), *operands)[0]["ratio"] == pytest.approx(
        ratio, rel=0.02
    )


@pytest.mark.parametrize(("key", "ours"), [("host", "lab-01"), ("route", "ort-cpu")])
def test_two_hosts_or_routes_are_compared_only_when_asked(key, ours):
    runs = [sweep(0, 100), sweep(1, 200, params={**SETUP, "threads": 8}, **{key: "other"})]
    comparison, _ = compare_runs(runs, f"{key}:{ours}", f"{key}:other")

    assert comparison["ratio"] == pytest.approx(2, rel=0.02)
    assert [change["key"] for change in comparison["changes"]] == [key, "threads"]
    assert [each["ratio"] for each in harness("compare").json["comparisons"]] == [None, None]


def test_an_emulator_is_not_compared_with_a_device():
    runs = [sweep(0, 100), sweep(1, 2, params={**SETUP, "emulated": True})]
    assert verdict(runs, "run-0", "run-1") == "incomparable"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("nope", "is not a run"),
        ("run-", "could be run-0 or run-1"),
        ("--baseline nope", "is not a run"),
        ("host:nope", "No run has the host"),
        ("--host nope", "has no records"),
        ("absent.jsonl", "There is no file"),
    ],
)
def test_what_is_not_there_is_refused(arguments, said):
    write(sweeps(100, 100))
    ran = harness("compare", *arguments.split())
    assert ran.status == 2
    assert said in ran.json["error"]["message"]


@pytest.mark.parametrize(
    ("broken", "later"),
    [
        (sweeps(*STEADY, 70), [sweep(30, 100, name="soak")]),
        (
            acceptance(0) + acceptance(1, "FAIL", {"parity": {"outcome": "failed"}}),
            acceptance(30, "INCOMPLETE", {"parity": None}),
        ),
    ],
)
def test_a_narrower_run_does_not_hide_a_regression(broken, later):
    write(broken + later)
    assert harness("compare").status == 3
    assert harness("compare", "--baseline", broken[-1]["run_id"]).status == 0


def test_a_server_that_is_down_continues_its_series():
    down = {name: {"outcome": "skipped"} for name in CRITERIA}
    write(acceptance(0) + acceptance(1, "NOT RUN", down, model=UNNAMED_MODEL))
    assert harness("compare").status == 3


def test_a_metric_that_disappears_is_incomparable():
    write([*sweeps(*STEADY), record(30, window=CLEAN)])
    (lost,) = harness("compare").json["comparisons"]
    assert (lost["metric"], lost["verdict"]) == ("decode_tok_s", "incomparable")


def test_a_named_base_is_neither_replaced_when_dirty_nor_compared_with_itself():
    write([sweep(0, 100), sweep(1, 100, window=DIRTY), sweep(2, 70)])
    assert harness("compare", "run-1").json["comparisons"][0]["verdict"] == "incomparable"
    assert "Both sides are run-2" in harness("compare", "run-2").json["error"]["message"]


@pytest.mark.parametrize(
    "inconclusive",
    [sweep(30, 100, window=DIRTY), sweep(30, 100, window=None), record(30, outcome="skipped")],
    ids=["dirty", "ungated", "skipped"],
)
def test_a_run_that_is_inconclusive_does_not_clear_a_slowdown(inconclusive):
    records = [*sweeps(*STEADY, 70), inconclusive]
    assert regressions(records) == ["sweep"]
    assert regressions(records, "--baseline", "run-30") == []
    assert regressions([*records, sweep(31, 100)]) == []
    assert regressions([*records, sweep(31, 70)], "--baseline", "run-30") == ["sweep"]


def test_a_skip_does_not_clear_a_broken_benchmark():
    records = [sweep(0, 100), record(1, window=CLEAN, **FAILED), record(2, outcome="skipped")]
    assert regressions(records) == ["sweep"]


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        ({"dtype": None, "device": None}, ["sweep"]),
        ({"graph": "a.onnx"}, ["sweep"]),
        ({"graph": "another.onnx"}, []),
        ({"dtype": "int4"}, []),
        ({"dtype": None, "variant": "another"}, []),
    ],
)
def test_a_test_that_stops_before_it_knows_its_params_continues_its_series(known, expected):
    passed = sweep(0, 100, params={**SETUP, "graph": "a.onnx", "digest": "0f"})
    assert regressions([record(1, params=SETUP | known, **FAILED), passed]) == expected


@pytest.mark.parametrize("cause", ["no room", "no route", "no model"])
def test_a_model_that_stops_loading_regresses_in_its_own_type(model_copy, monkeypatch, cause):
    accept = ("accept", "--model", model_copy, "--only", "startup")
    harness(*accept)
    write([{**each, "params": each["params"] | {"dtype": "int4"}} for each in read_history()])
    if cause == "no room":
        monkeypatch.setattr(planner, "choose_dtype", lambda *_: "int4")
        accept += ("--memory-limit", "1MiB")
    elif cause == "no route":
        monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_CPU", "absent")
    else:
        (model_copy / "genai_config.json").write_text("{")

    assert harness(*accept).status == 2
    assert regressions(read_history()) == ["startup"]


@pytest.mark.parametrize(
    ("base", "expected"), [({}, "incomparable"), ({"name": "soak"}, "inconclusive")]
)
def test_no_older_run_replaces_a_named_base(base, expected):
    both = [sweep(day, 1, name="both") for day in (1, 2)]
    write([sweep(0, 70, window=None), sweep(1, 100, **base), sweep(2, 70, window=None), *both])
    verdicts = {it["name"]: it["verdict"] for it in harness("compare", "run-1").json["comparisons"]}
    assert verdicts["sweep"] == expected


def test_a_pass_with_a_repaired_graph_clears_the_failure_before_it():
    def timed(day, digest):
        return sweep(day, 100, params={**SETUP, "graph": "a.onnx", "digest": digest})

    broken = record(1, params={**SETUP, "graph": "a.onnx"}, **FAILED)
    assert regressions([timed(0, "0f"), broken, timed(2, "1e")]) == []


def test_a_pass_does_not_hide_a_failure_of_its_series_in_the_same_run():
    assert regressions([sweep(0, 100), record(1, **FAILED), sweep(1, 100)]) == ["sweep"]
