"""The kernels that an ONNX Runtime profile shows running."""

import json
from pathlib import Path
from typing import Any


def read_kernels(profile: Path) -> list[dict[str, Any]]:
    return [
        {
            "name": event["name"].removesuffix("_kernel_time"),
            "op": event["args"]["op_name"],
            "provider": event["args"]["provider"],
            "seconds": event["dur"] / 1e6,
            "output_shapes": [
                shape
                for each in event["args"].get("output_type_shape", ())
                for shape in each.values()
            ],
        }
        for event in json.loads(profile.read_text(encoding="utf-8", errors="replace"))
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time")
    ]
