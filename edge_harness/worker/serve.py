"""Connect back to the controller, say hello, and answer its calls until it leaves."""

import importlib
import json
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from . import guard
from .service import Service
from .wire.link import Link
from .wire.protocol import VERSION, Message

SERVICES = {
    "ort-text": "ort.text.OrtText",
    "ort-plain": "ort.text.OrtPlain",
    "ort-graph": "ort.graph.OrtGraph",
    "genai-text": "ort.genai.GenaiText",
    "genai-plain": "ort.genai.GenaiPlain",
    "torch-text": "pytorch.text.TorchText",
    "torch-plain": "pytorch.text.TorchPlain",
    "torch-graph": "pytorch.graph.TorchGraph",
    "vllm-text": "vllm.text.VllmText",
    "vllm-plain": "vllm.text.VllmPlain",
    "probe-cut": "pytorch.probe_cut.ProbeCut",
    "export": "ort.export.Export",
    "reference": "pytorch.reference.Reference",
}


def main(make_service: Callable[[Callable[[Message], None]], Service] | None = None) -> NoReturn:
    """Serve the service that the controller's ticket names, or the one given."""
    line = sys.stdin.buffer.readline()
    if not line:
        raise SystemExit("No ticket came on standard input. Only edge-harness starts a worker.")
    ticket = json.loads(line)
    guard.start(ticket["launched_pid"])
    threading.excepthook = _crash

    make_service = make_service or _import_service(ticket["service"])
    link = Link(ticket["host"], ticket["port"])
    service = make_service(link.send)
    link.send(
        {
            "protocol": VERSION,
            "token": ticket["token"],
            "pid": os.getpid(),
            "versions": service.versions(),
        }
    )
    calls: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(link, service, calls), daemon=True).start()
    while True:
        _answer(service, calls.get())


def _import_service(name: str) -> type[Service]:
    module, _, attribute = SERVICES[name].rpartition(".")
    service: type[Service] = getattr(
        importlib.import_module(f".runtimes.{module}", __package__), attribute
    )
    return service


def _listen(link: Link, service: Service, calls: "queue.SimpleQueue[Message]") -> NoReturn:
    try:
        for call in link.messages():
            if _dispatch_of(service, call) == "queued":
                calls.put(call)
            else:
                _answer(service, call)
    except ConnectionError:
        pass
    service.close()
    _exit(0)


def _dispatch_of(service: Service, call: Message) -> str | None:
    """How the operation was offered, by this class or by one that it overrides."""
    methods = (vars(base).get(call["op"]) for base in type(service).__mro__)
    return next(filter(None, (getattr(method, "dispatch", None) for method in methods)), None)


def _answer(service: Service, call: Message) -> None:
    started = time.perf_counter()
    reply: Message = {"kind": "reply", "id": call.get("id")}
    try:
        if not _dispatch_of(service, call):
            raise LookupError(f"this worker has no operation {call['op']!r}")
        reply["result"] = getattr(service, call["op"])(**call["args"])
    except Exception as error:
        if reply["id"] is None:  # Nobody waits for a reply, so only a crash would be noticed.
            raise
        reply["error"] = f"{type(error).__name__}: {error}"
    if reply["id"] is not None:
        service.send({**reply, "worker_s": time.perf_counter() - started})


def _crash(failure: threading.ExceptHookArgs) -> NoReturn:
    traceback.print_exception(failure.exc_type, failure.exc_value, failure.exc_traceback)
    _exit(1)


def _exit(status: int) -> NoReturn:
    # A normal exit would wait for the runtime's threads, which may be mid-call.
    os._exit(status)
