"""The real worker, with one fault at one stage. EDGE_HARNESS_FAULTS is set to FAULT@STAGE."""

import os
import signal
import sys
import time
from pathlib import Path

from patching import before, replaces

from edge_harness.worker import serve
from edge_harness.worker.runtimes.ort.decoder import BoundSlot
from edge_harness.worker.runtimes.ort.graph import OrtGraph
from edge_harness.worker.runtimes.ort.text import OrtText
from edge_harness.worker.service import Service
from edge_harness.worker.text.request import Request
from edge_harness.worker.text.scheduler import Scheduler
from edge_harness.worker.wire import link, protocol

sockets = []


def hang():
    time.sleep(600)


def send_signal(pid, number):
    os.kill(pid, number)
    hang()


def flood():
    for stream in (sys.stdout, sys.stderr):
        stream.write(("x" * 1023 + "\n") * 5120)


FAULTS = {
    "kill": lambda: send_signal(os.getpid(), signal.SIGKILL),
    "hang": hang,
    "stop": lambda: send_signal(os.getpid(), signal.SIGSTOP),
    "garbage": lambda: sockets[0].sendall(b"garbage!"),
    "oversized": lambda: sockets[0].sendall(protocol.encode({})[:2] + b"\xff" * 4),
    "flood": flood,
    "ctrl-c": lambda: send_signal(os.getppid(), signal.SIGINT),
    "killed-controller": lambda: send_signal(os.getppid(), signal.SIGKILL),
}
fault, stage = os.environ["EDGE_HARNESS_FAULTS"].split("@")


def inject_fault(_=None):
    if not Path("struck").exists():
        Path("struck").write_text(str(os.getpid()))
        FAULTS[fault]()


@replaces(link, "connect")
def _(original, *address):
    sockets.append(original(*address))
    return sockets[-1]


before(BoundSlot, "feed", lambda _: time.sleep(0.002))  # Leave time to cancel.
STAGES = {
    "start": lambda: before(serve, "import_named", inject_fault),
    "handshake": lambda: before(Service, "versions", inject_fault),
    "load": lambda: before(OrtText, "load", inject_fault),
    "prefill": lambda: before(Request, "step", inject_fault),
    "decode": lambda: before(Request, "step", lambda it: it.generated == 3 and inject_fault()),
    "cancel": lambda: before(Scheduler, "cancel", inject_fault),
    "run": lambda: before(OrtGraph, "compute", lambda it: it._channel.is_shared and inject_fault()),
    "close": lambda: before(Service, "close", inject_fault),
}
STAGES[stage]()
serve.main()
