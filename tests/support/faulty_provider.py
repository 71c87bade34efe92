"""The real ONNX Runtime worker, on a provider that gets the nodes in EDGE_HARNESS_NODES wrong.

The variable is a JSON list of [NODE, ..., KIND]. planting.py has the kinds that distort an output.
"""

import ctypes
import json
import os
import tempfile
import time
from pathlib import Path

import onnx
from patching import replaces
from planting import as_faulty_provider

from edge_harness.worker import serve
from edge_harness.worker.runtimes.ort.graph import OrtGraph


def reject():
    raise RuntimeError("Failed to finalize the graph")


FAILURES = {"crash": lambda: ctypes.string_at(0), "hang": lambda: time.sleep(600), "reject": reject}


@replaces(OrtGraph, "load")
def _(original, service, call):
    source = call.graph
    model = onnx.load(source.stand_in or source.path, load_external_data=False)
    for kind in as_faulty_provider(model, json.loads(os.environ["EDGE_HARNESS_NODES"])):
        FAILURES[kind]()
    with tempfile.TemporaryDirectory() as folder:
        source.stand_in = str(Path(folder, "faulty.onnx"))
        Path(source.stand_in).write_bytes(model.SerializeToString())
        return original(service, call)


serve.main()
