"""The worker's main loop: connect to the controller, and answer calls until it disconnects."""

import json
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, get_type_hints

from . import guard
from .importing import import_named
from .service import Service
from .wire.link import Link
from .wire.messages import Hello, Reply, Send
from .wire.protocol import VERSION, Message, from_json

SERVICES = {
    "ort-text": "ort.text:OrtText",
    "ort-plain": "ort.text:OrtPlain",
    "ort-graph": "ort.graph:OrtGraph",
    "genai-text": "ort.genai:GenaiText",
    "genai-plain": "ort.genai:GenaiPlain",
    "torch-text": "pytorch.text:TorchText",
    "torch-plain": "pytorch.text:TorchPlain",
    "torch-graph": "pytorch.graph:TorchGraph",
    "vllm-text": "vllm.text:VllmText",
    "vllm-plain": "vllm.text:VllmPlain",
    "ort-model": "ort.model:OrtModel",
    "torch-model": "pytorch.model:TorchModel",
    "task-part": "task_part:PartService",
    "export-parts": "pytorch.model:PartsExport",
    "quantise": "ort.quantise:Quantise",
    "probe-cut": "pytorch.probe_cut:ProbeCut",
    "export": "ort.export:Export",
    "reference": "pytorch.reference:Reference",
}


def main(make_service: Callable[[Send], Service] | None = None) -> NoReturn:
    """Run the given service, or else the service named in the controller's start-up message."""
    line = sys.stdin.buffer.readline()
    if not line:
        raise SystemExit("Standard input has no start-up message. Let edge-harness start workers.")
    startup = json.loads(line)
    guard.start(startup["launched_pid"])
    threading.excepthook = _crash

    name = startup["service"]
    make_service = make_service or import_named(SERVICES.get(name, name))
    link = Link(startup["host"], startup["port"])
    service = make_service(link.send)
    link.send(Hello(VERSION, startup["token"], os.getpid(), service.versions()))
    calls: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(link, service, calls), daemon=True).start()
    while True:
        _answer(service, calls.get())


def _listen(link: Link, service: Service, calls: "queue.SimpleQueue[Message]") -> NoReturn:
    with suppress(ConnectionError):
        for call in link.messages():
            if getattr(_find_handler(service, call["op"]), "dispatch", None) == "queued":
                calls.put(call)
            else:
                _answer(service, call)
    service.close()
    _exit(0)


def _find_handler(service: Service, op: str) -> Any:
    """Return the @queued or @immediate method for `op`, from the service's class or a base."""
    methods = (vars(base).get(op) for base in type(service).__mro__)
    return next((method for method in methods if hasattr(method, "dispatch")), None)


def _answer(service: Service, call: Message) -> None:
    started, result, failure = time.perf_counter(), None, None
    try:
        if not (handler := _find_handler(service, call["op"])):
            raise LookupError(f"this worker has no operation {call['op']!r}")
        request_type = next(iter(get_type_hints(handler).values()))
        result = getattr(service, call["op"])(from_json(request_type, call["args"]))
    except Exception as error:
        if call["id"] is None:  # The controller expects no reply, so crash to report the error.
            raise
        failure = f"{type(error).__name__}: {error}"
    if call["id"] is not None:
        service.send(Reply(call["id"], time.perf_counter() - started, result, failure))


def _crash(failure: threading.ExceptHookArgs) -> NoReturn:
    traceback.print_exception(failure.exc_type, failure.exc_value, failure.exc_traceback)
    _exit(1)


def _exit(status: int) -> NoReturn:
    # A normal exit would wait for the runtime's threads, which may be in a long call.
    os._exit(status)
