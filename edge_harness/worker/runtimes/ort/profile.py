"""Read the executed kernels from an ONNX Runtime profile."""

import json
from bisect import bisect_right
from pathlib import Path
from typing import Any

from ...wire.evidence import Kernel

_CONTROL_FLOW = ("If", "Loop", "Scan")


def read_kernels(profile: Path) -> list[Kernel]:
    logged = json.loads(profile.read_text(encoding="utf-8", errors="replace"))
    events = [
        it for it in logged if it.get("cat") == "Node" and it["name"].endswith("_kernel_time")
    ]
    starts = sorted(it["ts"] for it in logged if it.get("name") == "model_run")
    leaves = [event for event in events if event["args"]["op_name"] not in _CONTROL_FLOW]
    kernels = []
    for event in events:
        name, args = event["name"].removesuffix("_kernel_time"), event["args"]
        shapes = [it for each in args.get("output_type_shape", ()) for it in each.values()]
        duration = _own_time(event, leaves) if args["op_name"] in _CONTROL_FLOW else event["dur"]
        run = bisect_right(starts[1:], event.get("ts", 0))
        kernels.append(Kernel(name, args["op_name"], args["provider"], duration / 1e6, shapes, run))
    return kernels


def _own_time(event: Any, leaves: list[Any]) -> int:
    """Return an event's duration without the kernels inside it, which have their own events."""
    inside = (it["dur"] for it in leaves if 0 <= it["ts"] - event["ts"] < event["dur"])
    return int(max(0, event["dur"] - sum(inside)))
