"""Tests of each fault at each stage of a real worker's life. docs/faults.md shows the table."""

import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from edge_harness.client.process import WorkerProcess

from ..support import graphs
from ..support.commands import ROOT, harness, harness_process, read_history

STAGES = ("start", "handshake", "load", "prefill", "decode", "cancel", "run", "close")
KILLED = -signal.SIGKILL
# The exit status at each stage. None where the fault cannot happen.
MATRIX = {
    "kill": (2, 2, 2, 3, 3, 3, 3, 0),
    "hang": (2, 2, 2, 3, 3, 3, 3, 0),
    "stop": (2, 2, 2, 3, 3, 3, 3, 0),
    "garbage": (None, 2, 2, 3, 3, 3, None, None),
    "oversized": (None, 2, 2, 3, 3, 3, None, None),
    "flood": (0, None, 0, None, 0, None, None, 0),
    "ctrl-c": (130, None, 130, None, 130, None, 130, None),
    "killed-controller": (KILLED, None, KILLED, None, KILLED, None, KILLED, None),
}
CELLS = [
    (fault, stage, status)
    for fault, statuses in MATRIX.items()
    for stage, status in zip(STAGES, statuses, strict=True)
    if status is not None
]
TIMEOUTS = dict.fromkeys(("start", "handshake"), "--start-timeout") | {
    "load": "--load-timeout",
    "cancel": "--cancel-timeout",
    "close": "--close-timeout",
}
CAUSES = {
    "kill": "killed by signal 9",
    "garbage": "not a frame",
    "oversized": "a frame of 4,294,967,295 bytes",
}
STALLS = ("hang", "stop")


@pytest.fixture(autouse=True)
def no_timeout_before_the_fault(isolated, monkeypatch):
    """Stop the clock of the short timeouts until the fault strikes, so a slow host passes too."""

    def since_the_fault():
        return time.time() - struck.stat().st_mtime if struck.exists() else 0

    struck, clock = Path("struck").absolute(), SimpleNamespace(monotonic=since_the_fault)
    for module in ("client.worker", "routes.interpreters.answer"):
        monkeypatch.setattr(f"edge_harness.{module}.time", clock)


@pytest.mark.parametrize(("fault", "stage", "status"), CELLS)
def test_a_fault_at_a_stage(monkeypatch, tiny_model, fault, stage, status):
    monkeypatch.setenv("EDGE_HARNESS_WORKER_ORT_CPU", str(ROOT / "tests/support/staged_worker.py"))
    monkeypatch.setenv("EDGE_HARNESS_FAULTS", f"{fault}@{stage}")
    timeout = TIMEOUTS.get(stage, "--call-timeout")
    patience = [timeout, 0.5] if fault in STALLS else []
    command = ["accept", "--model", tiny_model, "--only", "cancellation", "--threads", 1]
    if stage == "run":
        command = ["place", graphs.dense(), "--route", "ort-cpu"]
    ran = (harness_process if status in (130, KILLED) else harness)(*command, *patience)

    assert Path("struck").exists()
    assert ran.status == status, ran.stderr
    if fault == "killed-controller":  # conftest.py checks that the worker has exited too.
        assert ran.stdout == ""
    elif fault == "ctrl-c":
        assert ran.json["error"]["code"] == "interrupted"
    elif fault == "flood":
        assert ran.records["cancellation"]["outcome"] == "passed"
        assert len(ran.stdout + ran.stderr) < 1 << 20
    else:
        assert (timeout if fault in STALLS else CAUSES[fault]) in ran.stdout + ran.stderr
    assert "Traceback" not in ran.stderr
    if stage != "run":
        history = read_history()
        assert ("passed" in [record["outcome"] for record in history]) == (status == 0)
        verdicts = [record["evidence"]["verdict"] for record in history if record["kind"] == "run"]
        assert verdicts == {0: ["INCOMPLETE"], 2: ["FAIL"], 3: ["FAIL"]}.get(status, [])


def test_the_docs_show_this_matrix():
    page = (ROOT / "docs/faults.md").read_text(encoding="utf-8")
    for fault, statuses in MATRIX.items():
        cells = ["" if it is None else "killed" if it == KILLED else str(it) for it in statuses]
        assert " ".join(f"| `{fault}` | {' | '.join(cells)} |".split()) in page


def test_a_timeout_is_reported_even_if_the_guard_kills_the_worker_first(monkeypatch, tiny_model):
    def cut_and_wait(process):
        cut(process)
        process.wait_blocking(10)

    cut = WorkerProcess.close_stdin
    monkeypatch.setattr(WorkerProcess, "close_stdin", cut_and_wait)
    test_a_fault_at_a_stage(monkeypatch, tiny_model, "stop", "close", 0)
