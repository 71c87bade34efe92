"""--limit and the capacity benchmark, through the command, pytest and the host profile."""

from pathlib import Path

import pytest

from ..support.commands import harness, read_history, run_pytest
from ..support.fake_server import FakeServer

SMALL = ("--prompt-tokens", "16", "--gen-tokens", "4", "--runs", "1", "--warmup-runs", "0")
OWN_TESTS = """
import pytest
from edge_harness import Unverified

@pytest.mark.parametrize("size", [1, 9])
def test_queue(edge_record, size):
    edge_record.metric("wait_s", [0] * 100_000 + [size], unit="s", better="lower")

def test_unsure(edge_record):
    edge_record.metric("wait_s", [7], unit="s", better="lower")
    raise Unverified("Something else was not observed.")

def test_empty(edge_record):
    edge_record.metric("wait_s", [], unit="s", better="lower")

def test_evidence(edge_record):
    edge_record(score=0.75)
"""


@pytest.fixture
def server():
    with FakeServer(tok_s=100, first_token_s=0) as running:
        yield running


def bench(server, *options):
    return harness("bench", "--url", server.url, *SMALL, "--concurrency", "1", *options)


@pytest.mark.parametrize(("first_token_s", "status"), [(0, 0), (0.8, 3)])
def test_a_server_of_known_speed_decides_the_exit_status(server, first_token_s, status):
    server.first_token_s = first_token_s
    # With 21 samples, the p95 is the second slowest, so one pause of this machine does not count.
    runs = "1" if status else "21"
    ran = bench(server, "--runs", runs, "--limit", "ttft_s.p95<0.5", "--limit", "prefill_tok_s>1")

    slow, fast = ran.records["sweep"]["evidence"]["limits"]
    p95 = ran.records["sweep"]["evidence"]["statistics"]["ttft_s"]["p95"]
    assert (ran.status, fast["ok"]) == (status, True)
    assert slow == {"limit": "ttft_s.p95<0.5", "value": p95, "ok": not status}
    assert f"{'breaks' if status else 'is within'} the limit ttft_s.p95<0.5" in ran.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--limit tfft_s<1", "decode_tok_s, energy_j_per_token"),
        ("--limit ttft_s.avg<1", "The statistics are"),
        ("--limit ttft_s", "in quotes"),
        ("--benchmarks capacity --limit peak_tok_s>1", "needs a limit on one of"),
        ("--benchmarks capacity --limit ttft_s<1,max_concurrency>256", "Raise --max-concurrency"),
        ("--benchmarks capacity --limit ttft_s<1,max_concurrency<=256", "Raise --max-concurrency"),
    ],
)
def test_a_wrong_limit_is_refused_before_any_request(server, options, words):
    ran = bench(server, *options.split())
    assert (ran.status, server.requests) == (2, [])
    assert words in ran.json["error"]["message"]


@pytest.mark.parametrize("limit", ["sustained_ratio>0", "kl_source<9", "soak:ttft_s<99"])
def test_a_limit_that_nothing_measured_does_not_pass(server, limit):
    ran = bench(server, "--limit", limit)

    assert (ran.status, ran.json["verdicts"]) == (3, {"server": "INCOMPLETE"})
    unchecked = [{"limit": limit, "value": None, "ok": None}]
    assert ran.records["benchmarks"]["evidence"]["limits"] == unchecked


@pytest.mark.parametrize(
    ("limit", "verdict"),
    [("ttft_s<99", "PASS"), ("ttft_s>99", "FAIL"), ("sustained_ratio>0", "INCOMPLETE")],
)
def test_bench_takes_the_profiles_limits_and_leaves_those_of_criteria(server, limit, verdict):
    Path("edge-harness.toml").write_text(f"limit = ['kl_source<0.1', '{limit}']")
    assert bench(server).json["verdicts"] == {"server": verdict}


def test_capacity_finds_the_servers_slots():
    # A request beyond the slots waits for a whole answer of 1.5 s. The others do not wait.
    options = ("--benchmarks", "capacity", "--gen-tokens", "16", "--max-concurrency", "4")
    with FakeServer(tok_s=10, first_token_s=0, slots=3) as server:
        ran = bench(server, *options, "--limit", "ttft_s.max<1.2,max_concurrency>=3")

    record = ran.records["capacity"]
    levels = [(level["concurrency"], level["ok"]) for level in record["evidence"]["levels"]]
    assert (ran.status, record["metrics"]["max_concurrency"]["values"]) == (0, [3])
    assert "capacity 16in-16out  passed  max_concurrency is 3" in ran.stderr
    assert "--gen-tokens has no effect" not in ran.stderr
    assert levels == [(1, True), (2, True), (3, True), (4, False)]
    assert [check["ok"] for check in record["evidence"]["limits"]] == [True, True]


def test_capacity_fails_if_one_request_breaks_the_limit(server):
    ran = bench(server, "--benchmarks", "capacity", "--limit", "ttft_s<0")
    assert (ran.status, ran.records["capacity"]["metrics"]["max_concurrency"]["values"]) == (3, [0])


def test_a_worker_is_loaded_for_the_highest_concurrency_and_a_criterion_takes_limits(tiny_model):
    options = ("--benchmarks", "capacity", "--max-concurrency", "3", "--limit", "ttft_s<99")
    ran = harness("bench", "--model", tiny_model, *SMALL, *options)
    assert (ran.status, ran.records["capacity"]["evidence"]["is_lower_bound"]) == (0, True)
    assert "max_concurrency is at least 3" in ran.stderr

    ran = harness("accept", "--model", tiny_model, "--only", "startup", "--limit", "ready_s<0")
    assert (ran.status, ran.records["startup"]["outcome"]) == (3, "failed")


def test_tests_with_equal_params_get_distinct_names(server):
    marker = "@pytest.mark.parametrize('size', [1, '1', 2])"
    Path("test_mine.py").write_text(f"import pytest\n{marker}\ndef test_it(edge_record, size): ...")
    table = " ".join(run_pytest("--edge-url", server.url).stdout.split())
    assert "it[size=1] #1 passed mine.it[size=1] #2 passed mine.it[size=2] passed" in table


def test_limits_apply_to_a_users_own_metrics_under_pytest(server):
    Path("test_mine.py").write_text(OWN_TESTS)
    Path("edge-harness.toml").write_text(f"url = '{server.url}'\nlimit = 'wait_s.max<5, score>0.5'")
    ran = run_pytest()

    outcomes = [record["outcome"] for record in read_history()[:-1]]
    assert (ran.status, outcomes) == (1, ["passed", "failed", "failed", "skipped", "passed"])
    table = " ".join(ran.stdout.split())
    assert "mine.queue[size=9] failed 9 breaks the limit wait_s.max<5." in table

    ran = run_pytest("-k", "evidence", "--edge-limit", "wiat_s<1")
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert "wait_s" in ran.stdout.partition("The known metrics are")[2]

    # The history shows that wait_s is a user's metric, so the profile does not stop the command.
    Path("edge-harness.toml").write_text("limit = 'wait_s.max<5'")
    assert bench(server).status == 0
