import os
import sys
from pathlib import Path

import psutil
import pytest

from edge_harness.routes.interpreters import answer
from edge_harness.routes.interpreters.answer import NoAnswer, ask

ANSWERS = "print('noise', 'answer: ' + input().upper(), 'more noise', sep='\\n', flush=True)"
HANGS = "time.sleep(600)"
# As a driver's service does, it inherits the output and outlives the child.
LEAVES_A_SERVICE = f"""
service = subprocess.Popen([sys.executable, "-c", "import time; {HANGS}"])
open("service", "w").write(str(service.pid))
"""


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(answer, "_GRACE_S", 0.5)
    yield
    if Path("service").exists():
        psutil.Process(int(Path("service").read_text())).kill()


def ask_child(*steps, timeout_s=60):
    code = "\n".join(["import subprocess, sys, time", *steps])
    return ask([sys.executable, "-S", "-c", code], os.environ, "yes", "answer: ", timeout_s)


@pytest.mark.parametrize(
    "steps",
    [[ANSWERS], [ANSWERS, HANGS], [LEAVES_A_SERVICE, ANSWERS]],
    ids=["exits", "hangs-at-exit", "leaves-a-service"],
)
def test_an_answer_counts_whatever_the_child_does_next(steps):
    before = psutil.Process().children()

    assert ask_child(*steps) == "YES"
    assert set(psutil.Process().children()) <= set(before)


def test_an_exit_is_seen_while_a_service_holds_the_output():
    with pytest.raises(NoAnswer, match="status 1 and no answer: no driver"):
        ask_child(LEAVES_A_SERVICE, "sys.exit('no driver')")


def test_a_silent_child_is_ended_at_the_timeout():
    before = psutil.Process().children()

    with pytest.raises(TimeoutError):
        ask_child(HANGS, timeout_s=0.2)
    assert set(psutil.Process().children()) <= set(before)
