"""Read the executed kernels from an ONNX Runtime profile."""

import json
from pathlib import Path

from ...wire.evidence import Kernel


def read_kernels(profile: Path) -> list[Kernel]:
    kernels = []
    for event in json.loads(profile.read_text(encoding="utf-8", errors="replace")):
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            name, args = event["name"].removesuffix("_kernel_time"), event["args"]
            shapes = [it for each in args.get("output_type_shape", ()) for it in each.values()]
            seconds = event["dur"] / 1e6
            kernels.append(Kernel(name, args["op_name"], args["provider"], seconds, shapes))
    return kernels
