import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ..support.commands import eventually, harness
from ..support.fake_server import FakeServer
from ..support.signals import QUICK, ask_as_another_client

SMALL = ("--prompt-tokens", "16", "--runs", "1", "--warmup-runs", "0")
SWEEP_METRICS = {
    *("ttfr_s", "ttft_s", "itl_s", "decode_tok_s"),
    *("total_decode_tok_s", "prefill_tok_s", "peak_tok_s"),
}


def sweeps(ran):
    return [record for record in ran.json["records"] if record["name"] == "sweep"]


def bench(server, *options):
    gated = ("--clean-window", "--signals", "server", *QUICK)
    return harness("bench", "--url", server.url, *SMALL, *gated, *options)


def test_a_worker_is_swept_with_room_for_its_largest_cell(tiny_model):
    sizes = ("--gen-tokens", "8", "--context-tokens", "32", "--concurrency", "3")
    ran = harness("bench", "--model", tiny_model, "--benchmarks", "sweep", *SMALL, *sizes)

    assert (ran.status, ran.json["verdicts"]) == (0, {"ort-cpu": "PASS"})
    fresh, cached = sweeps(ran)
    cell = {"prompt_tokens": 16, "gen_tokens": 8, "context_tokens": 32, "concurrency": 3}
    assert fresh["params"].items() >= cell.items()
    assert cached["params"] == fresh["params"] | {"phase": "cached"} != fresh["params"]
    assert (fresh["window"], set(fresh["metrics"]) - {"energy_j_per_token"}) == (
        None,
        SWEEP_METRICS,
    )
    assert len(fresh["metrics"]["itl_s"]["values"]) == 3 * 7
    assert set(fresh["evidence"]["statistics"]["ttft_s"]) == {"median", "p95", "count"}
    assert fresh["evidence"]["planned"] == {"max_num_seqs": 3, "max_model_len": 56}
    for words in ("32cached-16in-8out-x3", "did not come from a cache", "pass --clean-window"):
        assert words in ran.stderr
    assert not Path(".benchmarks").exists()


def test_another_client_cancels_the_requests_and_only_that_cell_is_repeated():
    def arrive():
        assert eventually(lambda: server.running == 2, 30)
        with ask_as_another_client(server.url, 4000):
            seen["alone"] = eventually(lambda: len(server.requests) == 4, 30) and eventually(
                lambda: server.running == 1, 30
            )
            seen["sent"], server.tok_s = len(server.requests), 10_000

    def answer(_, count):  # The second cell would take minutes, unless it is cancelled.
        server.tok_s = 5 if len(server.requests) in (2, 3, 4) else 10_000
        return [(97, "a")] * count

    seen = {}
    with FakeServer(first_token_s=0, answer=answer, chunk_tokens=50) as server:
        threading.Thread(target=arrive, daemon=True).start()
        ran = bench(server, "--gen-tokens", "500", "--concurrency", "1,2")

    assert (ran.status, seen, len(server.requests)) == (0, {"alone": True, "sent": 4}, 6)
    assert [record["name"] for record in ran.json["records"]] == ["sweep", "sweep", "benchmarks"]
    first, second = (record["window"] for record in sweeps(ran))
    assert (first["clean"], first["earlier_attempts"], second["clean"]) == (True, [], True)
    assert "3 running" in second["earlier_attempts"][0][0]


def test_a_cell_that_stays_dirty_is_recorded_so_and_fails():
    def answer(_, count):
        server.generated += 1
        return [(97, "a")] * count

    with FakeServer(first_token_s=0, answer=answer) as server:
        ran = bench(server, "--gen-tokens", "2", "--concurrency", "1", "--retries", "1")

    (record,) = sweeps(ran)
    assert (ran.status, record["outcome"], len(server.requests)) == (3, "failed", 2)
    assert record["window"]["clean"] is False
    assert record["window"]["reasons"] == ["server: 1 token generated for other clients"]


def test_no_window_is_a_refusal_and_nothing_is_sent():
    with FakeServer(running=1) as server:
        ran = bench(server, "--window-timeout", "0.1")
    assert (ran.status, server.requests) == (2, [])
    assert [record["window"]["clean"] for record in sweeps(ran)] == [False] * 3


@pytest.mark.parametrize(
    "option", ["--concurrency=0", "--concurrency=,", "--gen-tokens=1,x", "--signals=disk"]
)
def test_a_bad_list_is_refused_by_name(option):
    ran = harness("bench", option)
    assert ran.status == 2
    assert ran.json["error"]["message"].startswith(f"{option.partition('=')[0]} must be")


@pytest.mark.parametrize("traits", [{"chunk_tokens": 128}, {"held_bytes": 12 << 10}], ids=str)
def test_an_answer_that_a_proxy_held_back_gives_no_speed(traits):
    with FakeServer(tok_s=100, first_token_s=0.1, **traits) as server:
        ran = bench(server, "--gen-tokens", "128", "--concurrency", "1")

    (record,) = sweeps(ran)
    assert (ran.status, record["outcome"], record["metrics"]) == (3, "skipped", {})
    assert "Turn off buffering" in record["reason"]


@pytest.mark.parametrize(
    ("traits", "outcome", "words"),
    [
        ({"longest_prompt": 256}, "failed", "read 256 tokens, but 2048 tokens were sent"),
        ({"faults": ["sends_a_sixth"]}, "skipped", "counted 60 tokens"),
    ],
    ids=["cut-prompt", "inflated-usage"],
)
def test_wrong_counts_give_no_metric_in_the_sweep_or_the_soak(traits, outcome, words):
    sizes = ("--prompt-tokens", "2048", "--gen-tokens", "60", "--concurrency", "1")
    both = ("--benchmarks", "sweep,soak", "--soak-time", "0.01", "--runs", "1")
    with FakeServer(tok_s=2000, first_token_s=0, **traits) as server:
        ran = harness("bench", "--url", server.url, *sizes, *both)

    assert ran.status == 3
    for record in (ran.records["sweep"], ran.records["soak"]):
        assert (record["outcome"], record["metrics"]) == (outcome, {})
        assert words in record["reason"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no ulimit.")
def test_a_low_limit_on_open_files_is_named_and_smaller_cells_still_run():
    limited = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", sys.executable, "-m", "edge_harness"]
    sizes = ("--gen-tokens", "4", "--concurrency", "8,200")
    with FakeServer(tok_s=2000, first_token_s=0) as server:
        command = [*limited, "bench", "--url", server.url, *SMALL, *sizes]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    assert (ran.returncode, len(server.requests)) == (3, 8)
    assert "benchmarks: INCOMPLETE" in ran.stdout
    assert "`ulimit -n` is 128" in " ".join(ran.stdout.split())
