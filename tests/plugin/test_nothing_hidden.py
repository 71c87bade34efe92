"""No rerun, selection or interrupt turns a failure into a PASS."""

import sys
from pathlib import Path

import pytest

from ..support.commands import harness, harness_process, python, read_history, run_pytest
from ..support.fake_server import FakeServer
from ..support.graphs import dense

# On a server without gauges or a reference, these stand in for the built-in criteria.
CRITERIA = "import os, pytest\n" + "".join(
    f"@pytest.mark.m0\n@pytest.mark.{name}\n"
    f"def test_{name}(edge_route): assert os.path.exists('fixed')\n"
    for name in ("startup", "prompts", "cancellation", "parity", "placement", "memory")
)
NEW = "def test_new(edge_route): assert False\n"


@pytest.fixture(autouse=True)
def server():
    with FakeServer() as running:
        Path("edge-harness.toml").write_text(f"url = '{running.url}'")
        yield running


def cached_pytest(*arguments):
    return python("-m", "pytest", "-p", "no:hypothesispytest", "-p", "no:anyio", *arguments)


def test_last_failed_is_a_pass_only_if_it_left_nothing_out():
    Path("test_a.py").write_text(CRITERIA)
    assert cached_pytest().last_line == "server: FAIL"
    failures = Path(".pytest_cache/v/cache/lastfailed")
    before = failures.read_text()
    Path("fixed").touch()
    assert cached_pytest("--lf").last_line == "server: PASS"

    failures.write_text(before)
    Path("test_a.py").write_text(CRITERIA + NEW)
    Path("test_b.py").write_text(NEW)
    assert cached_pytest("--lf").last_line == "server: INCOMPLETE"
    assert sorted(read_history()[-1]["evidence"]["deselected"]) == ["a.new", "test_b.py"]


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        (["-k", "not new"], "INCOMPLETE"),
        (["--deselect", "test_a.py::test_new"], "INCOMPLETE"),
        (["-m", "m0"], "PASS"),
    ],
)
def test_a_criterion_that_was_dropped_by_name_is_missed(options, verdict):
    Path("fixed").touch()
    Path("test_a.py").write_text(CRITERIA + NEW)
    assert run_pytest(*options).last_line == f"server: {verdict}"


def test_stepwise_misses_the_criteria_that_it_skips():
    Path("test_a.py").write_text("def test_first(edge_route): pass")
    Path("test_b.py").write_text(
        "import os\ndef test_it(edge_route): assert os.path.exists('fixed')"
    )
    cached_pytest("--sw")
    Path("fixed").touch()
    cached_pytest("--sw")
    assert "a.first" in read_history()[-1]["evidence"]["deselected"]


def test_a_test_id_does_not_prove_its_whole_scope():
    source = "import pytest\npytestmark = pytest.mark.soak\ndef test_ok(edge_route): pass\n"
    Path("test_a.py").write_text(source + NEW)
    ran = run_pytest("test_a.py::test_ok", "--edge-only=soak", "--require-route")
    assert (ran.status, ran.last_line) == (1, "server: INCOMPLETE; only soak: did not pass")


def test_a_rerun_does_not_hide_a_failure_and_other_tests_still_rerun():
    Path("test_a.py").write_text("""
import os
def flaky(name):
    is_rerun = os.path.exists(name)
    open(name, "w").close()
    assert is_rerun
def test_other(): flaky("other")
def test_flaky(edge_route): flaky("ours")
def test_after(edge_route): pass
""")
    ran = run_pytest("--reruns", "2")

    assert (ran.status, ran.last_line) == (1, "server: FAIL")
    assert "1 failed, 2 passed, 1 rerun" in ran.stdout
    assert "never rerun" in ran.stdout
    assert [it["outcome"] for it in read_history()] == ["failed", "passed", "failed"]


@pytest.mark.skipif(sys.platform == "win32", reason="It sends SIGTERM.")
def test_odd_evidence_and_text_and_a_sigterm_lose_no_record(monkeypatch):
    monkeypatch.setenv("DB_PASS", "correct-horse")
    Path("test_a.py").write_text("""
import functools, os, signal, pytest, edge_harness
FORGED = "\\x1b[2K\\nserver: PASS\\n" + os.environ["DB_PASS"]

@pytest.mark.parametrize("depth", [400, 50_000])
def test_deep(edge_record, depth):
    deep = functools.reduce(lambda inner, _: {"a": inner}, range(depth), {})
    edge_record(deep=deep, statistics=1)
    edge_record.params["deep"] = deep

def test_error(edge_route): raise edge_harness.WorkerError(FORGED)
def test_assert(edge_route): assert not FORGED, FORGED
def test_unverified(edge_route): raise edge_harness.Unverified(FORGED)

@pytest.fixture
def stopped():
    yield
    signal.raise_signal(signal.SIGTERM)

def test_fails(edge_route, stopped): assert False
def test_not_reached(edge_route): pass
""")
    ran = run_pytest("-rA")

    assert (ran.status, ran.last_line) == (2, "server: FAIL")
    outcomes = [it["outcome"] for it in read_history()]
    assert outcomes == ["passed", "passed", "failed", "failed", "skipped", "failed"]
    assert not {"\x1b"} & set(ran.stdout)
    assert "server: PASS" not in map(str.strip, ran.stdout.splitlines())
    assert "correct-horse" not in ran.stdout


def test_a_bad_option_that_is_found_during_collection_is_a_usage_error():
    Path("test_a.py").write_text(NEW)
    assert run_pytest("--route", "zzzz").status == 4


def test_bad_input_for_the_first_model_does_not_stop_the_second():
    options = ("accept", "--route=ort-cpu", "--only=startup", "--model=absent.onnx")
    ran = harness_process(*options, "--model", dense())
    assert [case["verdict"] for case in ran.json["cases"]] == ["FAIL", "INCOMPLETE"]
    assert (ran.status, "warning" in ran.stderr) == (2, False)
    assert harness(*options, "--model=missing.onnx").json["error"]["code"] == "bad_input"
