"""The real ONNX Runtime worker, with the faults that the variable EDGE_HARNESS_FAULTS names."""

import ctypes
import functools
import mmap
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from patching import after, before, replaces

from edge_harness.worker import serve, service
from edge_harness.worker.runtimes.ort.decoder import BoundSlot
from edge_harness.worker.runtimes.ort.graph import OrtGraph
from edge_harness.worker.runtimes.ort.text import OrtText
from edge_harness.worker.text.request import Request
from edge_harness.worker.text.scheduler import Scheduler
from edge_harness.worker.wire import link
from edge_harness.worker.wire.messages import Chunk, End, Progress
from edge_harness.worker.wire.protocol import encode
from edge_harness.worker.wire.tensors import TensorChannel

kept = []


def slow():
    before(BoundSlot, "feed", lambda _: time.sleep(0.002))


# Starting and ending


def dies_at_start():
    sys.exit(f"libnpu.so.1: cannot open shared object file ({os.environ.get('VENDOR_API_KEY')})")


def wrong_protocol():
    serve.VERSION = 0


def _connect_other_clients_first(*greetings):
    @replaces(link, "connect")
    def _(original, *address):
        for greeting in greetings:
            kept.append(socket.create_connection(address))
            kept[-1].sendall(greeting)
            assert not greeting or kept[-1].recv(1) == b"", "a stranger was not dropped"
        return original(*address)


def silent_other_client():
    _connect_other_clients_first(b"")


def other_client_with_a_wrong_token():
    _connect_other_clients_first(
        b"GET / HTTP/1.1\r\n\r\n", encode({"protocol": 1, "token": "guess"})
    )


def holds_the_gil_in_load():
    def freeze(_):
        Path("frozen").write_text(str(os.getpid()))
        # PyDLL does not release the GIL, like some driver calls.
        if sys.platform == "win32":
            ctypes.PyDLL("kernel32").Sleep(600_000)
        ctypes.PyDLL(None).sleep(600)

    before(OrtText, "load", freeze)


def has_a_child():
    code = "import time; held = b'x' * (300 << 20); print(flush=True); time.sleep(600)"
    command = [sys.executable, "-c", code]
    kept.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE))
    kept[-1].stdout.readline()


def will_not_exit():
    serve._exit = lambda status: time.sleep(600)


def crashes_in_load():
    before(OrtText, "load", lambda _: os._exit(7))


def crashes_when_idle():
    after(Scheduler, "status", lambda _: threading.Timer(0.05, os._exit, [7]).start())


def crashes_in_decode():
    after(Request, "add", lambda request: request.generated == 3 and os._exit(7))


def hangs_in_decode():
    before(Request, "step", lambda request: request.generated == 3 and time.sleep(600))


def ignores_the_window():
    Request.can_step = True
    Request.chunk_is_due = lambda request: True


def never_pauses():
    """Go on during a pause, but slowly and without sending, so that a late observer sees it too."""
    may_send, Request.can_step = Request.can_step.fget, True
    before(Request, "step", lambda request: may_send(request) or time.sleep(0.01))

    @replaces(Request, "chunk_is_due")
    def _(original, request):
        return may_send(request) and original(request)


def chunk_for_each_token():
    Request.chunk_is_due = lambda request: True


# Tokens


def too_few_tokens():
    after(Request, "__post_init__", lambda request: setattr(request, "max_tokens", 20))


def one_token():
    Request.__post_init__ = _one_token


def wrong_token():
    @replaces(Request, "choose")
    def _(original, request, logits):
        return (original(request, logits) + (request.generated == 5)) % len(logits)


def _wrong_when(condition):
    """Choose the least likely token whenever `condition(request)` is true."""

    @replaces(Request, "choose")
    def _(original, request, logits):
        return original(request, -logits if condition(request) else logits)


def wrong_beside_another_request():
    after(Scheduler, "__init__", kept.append)
    _wrong_when(lambda _: len(kept[0]._running) > 1)


def wrong_after_cancel():
    after(Scheduler, "cancel", lambda _: kept.append(time.perf_counter()))
    _wrong_when(lambda request: kept and request._received_at > kept[0])


def wrong_in_the_running_request_after_cancel():
    @replaces(Scheduler, "cancel")
    def _(original, scheduler, stream, epoch):
        kept.extend(it for it in scheduler._running if it.stream != stream)
        original(scheduler, stream, epoch)

    @replaces(Scheduler, "_run_step")
    def _(original, scheduler, request):
        """Keep the neighbour from finishing before the cancel arrives."""
        is_beside_a_long_one = any(it.max_tokens > request.max_tokens for it in scheduler._running)
        if is_beside_a_long_one and request.generated and not kept:
            scheduler._changed.wait(0.1)
        original(scheduler, request)

    _wrong_when(lambda request: request in kept)


def wrong_in_the_cancelled_slot():
    """Make the next request in the cancelled request's slot wrong, and no other."""

    @replaces(Scheduler, "cancel")
    def _(original, scheduler, stream, epoch):
        kept.append(scheduler._running.get(scheduler._find(stream)))
        original(scheduler, stream, epoch)

    @replaces(Request, "step")
    def _(original, request, slot, chunk_tokens):
        if slot in kept and not request.generated:
            kept[:] = [request]
        return original(request, slot, chunk_tokens)

    _wrong_when(lambda request: request in kept)


def wrong_past_2400():
    _wrong_when(lambda request: len(request.prompt) + request.generated > 2400)


def wrong_after_a_pause():
    @replaces(Scheduler, "acknowledge")
    def _(original, scheduler, stream, chunks):
        if (request := scheduler._find(stream)) and not request.can_step:
            kept.append(request)
        original(scheduler, stream, chunks)

    _wrong_when(lambda request: request in kept)


def wrong_after_a_kill():
    """Leave a file that only a clean exit removes, and trust it at the next start."""
    lock = Path("engine.lock")
    is_stale = lock.exists()
    after(OrtText, "load", lambda _: lock.touch())
    OrtText.close = lambda _: lock.unlink()
    _wrong_when(lambda _: is_stale)


def wrong_after_a_one_token_chunk():
    _wrong_when(lambda request: len(request.prompt) % 256 == 1)


def nan_in_decode():
    @replaces(Request, "choose")
    def _(original, request, logits):
        return original(request, logits * (np.nan if request.generated == 3 else 1))


def nan_outputs():
    @replaces(OrtGraph, "compute")
    def _(original, graph, inputs):
        return {name: array * np.nan for name, array in original(graph, inputs).items()}


def refuses_graphs():
    before(OrtGraph, "load", lambda _: 1 / 0)


def nan_logits():
    @replaces(Request, "choose")
    def _(original, request, logits):
        return original(request, np.append(logits[1:], np.nan))


# Cancelling


def late_event():
    @replaces(OrtText, "cancel")
    def _(original, text, call):
        original(text, call)
        late = Chunk(call.stream, 0, [(1, 1.0)])
        threading.Timer(0.05, text.send, [late]).start()


def ignores_cancel():
    Scheduler.cancel = lambda scheduler, stream, epoch: None


def raises_in_cancel():
    before(Scheduler, "cancel", lambda _: 1 / 0)


def keeps_generating():
    """Report that the request has stopped, but keep generating without sending tokens."""

    def cancel(scheduler, stream, epoch):
        request = scheduler._find(stream)
        request.take_chunk = lambda: request._unsent.clear() or Progress()
        scheduler._send(Chunk(stream, 1, [], End("cancelled", 0, 0, 0)))
        kept.append(str(stream))

    Scheduler.cancel = cancel


def hides_the_request():
    @replaces(Scheduler, "status")
    def _(original, scheduler):
        status = original(scheduler)
        status.free_slots += sum(status.running.pop(each, None) is not None for each in kept)
        return status


def keeps_the_slot():
    @replaces(Scheduler, "_finish")
    def _(original, scheduler, request):
        original(scheduler, request)
        if request.finish_reason == "cancelled":
            scheduler._free.pop()


def keeps_the_cache():
    after(Scheduler, "cancel", lambda _: kept.append("blocks"))

    @replaces(Scheduler, "status")
    def _(original, scheduler):
        return replace(original(scheduler), kv_usage=0.25 * len(kept))


def keeps_computing_after_cancel():
    def spin():
        while True:
            np.sort(np.random.default_rng().random(200_000))

    after(Scheduler, "cancel", lambda _: threading.Thread(target=spin, daemon=True).start())

    @replaces(Scheduler, "status")
    def _(original, scheduler):
        """Report the time of ten such threads. On a busy host, one gets too little of a core."""
        status = original(scheduler)
        return replace(status, cpu_s=10 * status.cpu_s)


def cancels_the_neighbour():
    def cut_short(scheduler):
        for request in list(scheduler._running):
            request.max_tokens = 1

    after(Scheduler, "cancel", cut_short)


def broken_after_cancel():
    after(Scheduler, "cancel", lambda _: setattr(Request, "__post_init__", _one_token))


def _one_token(request):
    request._random, request.max_tokens = None, 1


# Placement and memory


def _edit_evidence(change):
    @replaces(OrtText, "load")
    def _(original, text, call):
        evidence = original(text, call)
        change(evidence)
        return evidence


def no_placement_evidence():
    _edit_evidence(lambda evidence: vars(evidence).update(assignment=None, kernels=None))


def matmuls_elsewhere():
    def move(evidence):
        for node in evidence.assignment:
            if node.op == "MatMul":
                node.provider = "SomeOtherExecutionProvider"

    _edit_evidence(move)


def memory_spike():
    after(OrtText, "load", lambda _: np.ones(400 << 20, np.uint8))


def no_memory_report():
    service.peak_resident_bytes = lambda: None


# Shared buffers


def cannot_map():
    before(TensorChannel, "share", lambda _: Path("absent").read_bytes())


def maps_a_copy():
    """Map a private copy: the worker reads the initial data, but its writes are not shared."""
    mmap.mmap = functools.partial(mmap.mmap, access=mmap.ACCESS_COPY)


for fault in filter(None, os.environ["EDGE_HARNESS_FAULTS"].split(",")):
    globals()[fault]()
serve.main()
