"""`edge-harness ab`, on real ONNX Runtime and on servers of known speed."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from edge_harness.bench.ab.contender import Contender
from edge_harness.bench.ab.idling import Idler
from edge_harness.client.program import ProgramProcess
from edge_harness.tasks.text.workload import TextWorkload

from ..support.commands import eventually, harness, is_alive, read_history, run_pytest
from ..support.fake_server import FakeServer
from ..support.graphs import dense, two_outputs, write_graph
from ..support.signals import QUICK

ONE_PAIR = ("--max-time", 0.001, "--warmup-runs", 0)
FAST, SLOW = {"tok_s": 2000, "first_token_s": 0}, {"tok_s": 20, "first_token_s": 0.15}


def ab(a, b, *options):
    return harness("ab", "--a", a, "--b", b, *options)


@contextmanager
def servers(a=FAST, b=FAST):
    with FakeServer(**a) as first, FakeServer(**b) as second:
        yield first, second


def ab_of(first, second, *options):
    return ab(f"url={first.url}", f"url={second.url}", *options)


@pytest.mark.parametrize(
    ("speeds", "verdict", "status"), [((FAST, SLOW), "regressed", 3), ((SLOW, FAST), "improved", 0)]
)
def test_a_slower_server_is_found_and_recorded(speeds, verdict, status):
    with servers(*speeds) as both:
        ran = ab_of(*both, "--gen-tokens", 1)

    (ttft,) = ran.json["comparisons"]
    assert (ran.status, ttft["metric"], ttft["verdict"]) == (status, "ttft_s", verdict)
    assert ttft["interval"][0] <= ttft["ratio"] <= ttft["interval"][1]
    assert (ttft["ratio"] > 1) == (verdict == "regressed")
    assert ran.json["seconds"] < 300, "The test did not stop when it had decided."
    (record,) = read_history()
    assert (record["name"], record["outcome"]) == ("ab", "failed" if status else "passed")
    assert len(record["metrics"]["b.ttft_s"]["values"]) == ran.json["pairs"]
    assert f"B against A: {verdict}" in ran.stderr


def test_both_sides_get_the_same_prompts_and_no_prompt_twice():
    with servers() as both:
        ab_of(*both, "--max-time", 0.001, "--warmup-runs", 3, "--gen-tokens", 5)

    a, b = ([str(it["prompt"]) for it in each.requests if it["max_tokens"] == 5] for each in both)
    assert a == b
    assert len(set(a)) == len(a) == 4


@pytest.mark.parametrize(
    ("profile", "own", "lengths"),
    [
        ("", [], (32, 8)),
        ("[routes.ort-cpu]\nprompt-tokens = 20", [], (20, 8)),
        ("", ["--b", "gen-tokens=4"], (32, "8 → 4")),
    ],
)
def test_sides_on_different_devices_get_the_same_lengths(tiny_model, profile, own, lengths):
    Path("edge-harness.toml").write_text(profile)
    with FakeServer(**FAST) as server:
        ran = ab(f"url={server.url}", f"model={tiny_model}", *own, *ONE_PAIR)

    params = ran.json["comparisons"][0]["params"]
    assert (params["prompt_tokens"], params["gen_tokens"]) == lengths


def test_it_warns_of_a_difference_that_it_does_not_measure():
    with FakeServer(**FAST) as server:
        ran = ab("temperature=1", "limit=ttft_s<0", "--url", server.url, *ONE_PAIR)

    assert "--a temperature has no effect on ab." in ran.stderr
    assert "--b limit has no effect on ab." in ran.stderr


def test_it_says_that_a_side_is_emulated(monkeypatch):
    is_b = property(lambda route: route.settings.variant == "b")
    monkeypatch.setattr("edge_harness.routes.resolve.ResolvedRoute.emulated", is_b)
    ran = ab("variant=a", "variant=b", "--graph", dense(), "--allow-emulated", *ONE_PAIR)

    assert [note[0] for note in ran.json["notes"] if "ran on an emulator" in note] == ["B"]


def test_one_server_cannot_answer_b_from_its_cache_of_a():
    with FakeServer(**FAST) as server:
        ab_of(server, server, *ONE_PAIR, "--gen-tokens", 5)

    a, b = (it["prompt"] for it in server.requests if it["max_tokens"] == 5)
    assert a != b


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--strict"], 3)])
def test_running_out_of_time_is_inconclusive(options, status):
    with servers() as both:
        ran = ab_of(*both, *ONE_PAIR, *options)

    assert (ran.status, ran.json["verdict"], ran.json["pairs"]) == (status, "inconclusive", 1)
    assert "Raise --max-time" in ran.stderr
    assert read_history()[0]["outcome"] == "skipped"


@pytest.mark.parametrize(
    ("a", "b", "agree"), [("x", "x", True), ("x", "y", False), ("", "", None), ("x", "", False)]
)
def test_it_says_whether_the_texts_agree(a, b, agree):
    def saying(text):
        return {**FAST, "answer": lambda _, count: [(97, text)] * count}

    with servers(saying(a), saying(b)) as both:
        assert ab_of(*both, *ONE_PAIR).json["outputs"]["agree"] is agree


@pytest.mark.parametrize(("small", "agree"), [(1e-4, True), (2e-4, False)])
def test_it_says_whether_two_graphs_agree(small, agree):
    a, b = two_outputs("a.onnx"), two_outputs("b.onnx", small)
    ran = ab(f"graph={a}", f"graph={b}", *ONE_PAIR)

    assert ran.json["outputs"]["agree"] is agree
    assert agree or "scores" in ran.json["outputs"]["detail"]
    assert [it["metric"] for it in ran.json["comparisons"]] == ["latency_s"]


def test_a_side_changes_one_dimension_and_keeps_the_shared_ones():
    graph = write_graph("free.onnx", "(float[n,m] x) => (float[n,m] y) { y = Tanh(x) }")
    ran = ab("threads=1", "dim=n=3", "--graph", graph, "--dim", "n=2", "--dim", "m=4", *ONE_PAIR)

    assert ran.json["comparisons"][0]["params"] == {"dim_n": "2 → 3", "dim_m": 4}


def test_a_side_has_its_own_interpreter():
    Path("python").write_text(f'#!/bin/sh\ntouch "{Path.cwd()}/used"\nexec {sys.executable} "$@"\n')
    Path("python").chmod(0o755)
    ran = ab("route=ort-cpu", f"python={Path.cwd() / 'python'}", "--graph", dense(), *ONE_PAIR)

    assert (ran.status, ran.json["outputs"]["agree"], Path("used").exists()) == (0, True, True)


def test_the_idle_side_is_suspended_and_both_are_stopped_at_the_end(tiny_model, monkeypatch):
    workers, measure = {}, TextWorkload.measure

    def is_suspended(process):
        return process.status() == psutil.STATUS_STOPPED

    async def watched(workload, number):
        pid = workload._engine.worker.pid
        own = workers.setdefault(pid, psutil.Process(pid))
        assert not is_suspended(own)
        for other in filter(is_alive, set(workers.values()) - {own}):
            assert eventually(lambda: is_suspended(other), 60)  # noqa: B023
            assert not any(map(is_suspended, other.children())), "The guard must keep running."
        return await measure(workload, number)

    monkeypatch.setattr(TextWorkload, "measure", watched)
    ran = ab("threads=1", "threads=2", "--model", tiny_model, "--max-time", 0.001)

    assert (ran.status, ran.json["in_blocks"], ran.json["outputs"]["agree"]) == (0, False, True)
    assert [it["metric"] for it in ran.json["comparisons"]] == ["ttft_s", "decode_tok_s"]
    assert [is_alive(each) for each in workers.values()] == [False] * 4  # Two for each load order.


async def test_a_suspended_program_still_ends_when_the_harness_dies():
    command = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
    supervisor = ProgramProcess(command, dict(os.environ), False, print)
    try:
        assert eventually(psutil.Process(supervisor.pid).children, 60)
        (program,) = psutil.Process(supervisor.pid).children()
        assert eventually(lambda: program.cmdline() == command, 60)
        session = Mock(process_ids=lambda: {supervisor.pid})
        session.route.spec.backend.is_external = False
        await Idler([session]).rest()
        assert eventually(lambda: program.status() == psutil.STATUS_STOPPED, 60)

        supervisor.close_stdin()
        assert eventually(lambda: not is_alive(program), 60)
    finally:
        await supervisor.end(0)


def test_a_users_server_is_never_suspended_and_one_that_stays_busy_is_named(monkeypatch):
    monkeypatch.setattr(psutil.Process, "suspend", lambda _: pytest.fail("It was suspended."))
    monkeypatch.setattr("edge_harness.bench.ab.idling._MAX_WAIT_S", 0.1)
    monkeypatch.setattr("edge_harness.machine.processes.ProcessTree.take_cpu_s", lambda _: 0.04)
    with servers() as both:
        assert "The server of B kept using the CPU" in ab_of(*both, *ONE_PAIR).stderr


def test_sides_that_do_not_fit_together_are_loaded_in_turn(tiny_model):
    model = ("--model", tiny_model, "--max-model-len", 128)
    needed = harness("plan", "--route", "ort-cpu", *model).json["budget"]["peak_bytes"]
    ran = ab("threads=1", "threads=1", *model, "--memory-limit", int(needed * 1.5), *ONE_PAIR)

    assert (ran.status, ran.json["in_blocks"], ran.json["outputs"]["agree"]) == (0, True, True)
    assert "did not fit in memory" in ran.stderr


@pytest.mark.parametrize("is_disturbed", [False, True])
def test_the_clean_window_watches_both_servers(is_disturbed, monkeypatch):
    rest = Idler.rest

    async def with_another_client(idler):
        both[1].generated += is_disturbed
        await rest(idler)

    monkeypatch.setattr(Idler, "rest", with_another_client)
    with servers() as both:
        window = ("--clean-window", "--signals", "server", *QUICK, "--retries", 1)
        ran = ab_of(*both, *ONE_PAIR, *window)

    (record,) = read_history()
    assert (ran.status, record["window"]["clean"]) == (3 * is_disturbed, not is_disturbed)
    assert len(record["window"]["earlier_attempts"]) == is_disturbed
    assert (record["evidence"]["verdict"] == "incomparable") == is_disturbed


def test_a_side_that_breaks_is_recorded_without_a_verdict(monkeypatch):
    outputs = Contender.outputs

    async def then_break(side):
        found = await outputs(side)
        both[0].faults = {"error_event"}
        return found

    monkeypatch.setattr(Contender, "outputs", then_break)
    with servers() as both:
        ran = ab_of(*both)

    (record,) = read_history()
    assert ran.status != 0
    assert (record["outcome"], record["evidence"]["verdict"]) == ("failed", "incomparable")
    assert "The engine died" in record["reason"]


def test_a_secret_of_a_side_is_neither_shown_nor_recorded():
    ran = ab("env=VENDOR_API_KEY=hunter2hunter2", "threads=1", "--graph", dense(), *ONE_PAIR)

    assert ran.status == 0
    assert "hunter2" not in ran.stdout + ran.stderr + str(read_history())


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("", "Say how the sides differ"),
        ("--a threads", "--a takes NAME=VALUE"),
        ("--b thread=1", 'there is no setting "thread"'),
        ("--b threads=many", "--b threads must be"),
        ("--a history=other.jsonl", "both sides share this setting"),
        ("--a route=all", "one model on one route"),
        ("--a threads=1 --max-time never", "--max-time"),
        ("--a threads=1 --threshold 0", "--threshold"),
        ("--a graph=dense.onnx", "the same kind of model"),
        ("--a prompt-tokens=8,16", "the same number of lengths"),
    ],
)
def test_bad_input_is_refused_before_anything_loads(tiny_model, options, said):
    dense()
    ran = harness("ab", "--model", tiny_model, *options.split())

    assert (ran.status, "Loading" in ran.stderr) == (2, False)
    assert said in ran.json["error"]["message"]


def test_a_pytest_test_can_run_an_ab_test(tiny_model):
    Path("test_mine.py").write_text("""
async def test_threads(edge_ab):
    result = await edge_ab({"threads": 1}, {"threads": 2}, threshold="2%", max_time=0.001)
    assert (result.verdict, result.threshold, result.outputs.agree) == ("inconclusive", 0.02, True)
""")
    ran = run_pytest("test_mine.py", "--route", "ort-cpu", "--edge-model", tiny_model)

    assert ran.status == 0, ran.stdout
    assert [it["name"] for it in read_history()] == ["ab", "threads", "benchmarks"]
