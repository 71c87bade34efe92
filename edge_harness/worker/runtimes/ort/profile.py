"""Read the executed kernels from an ONNX Runtime profile."""

import json
from pathlib import Path
from typing import Any

from ...wire.evidence import Kernel

_CONTROL_FLOW = ("If", "Loop", "Scan")


def read_kernels(profile: Path) -> list[Kernel]:
    events = [
        event
        for event in json.loads(profile.read_text(encoding="utf-8", errors="replace"))
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time")
    ]
    leaves = [event for event in events if event["args"]["op_name"] not in _CONTROL_FLOW]
    kernels = []
    for event in events:
        name, args = event["name"].removesuffix("_kernel_time"), event["args"]
        shapes = [it for each in args.get("output_type_shape", ()) for it in each.values()]
        duration = _own_time(event, leaves) if args["op_name"] in _CONTROL_FLOW else event["dur"]
        kernels.append(Kernel(name, args["op_name"], args["provider"], duration / 1e6, shapes))
    return kernels


def _own_time(event: Any, leaves: list[Any]) -> int:
    """Return an event's duration without the kernels inside it, which have their own events."""
    inside = (it["dur"] for it in leaves if 0 <= it["ts"] - event["ts"] < event["dur"])
    return int(max(0, event["dur"] - sum(inside)))
