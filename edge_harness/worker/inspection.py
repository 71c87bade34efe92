"""Say whether this interpreter has what a route needs. One JSON request in, one answer out."""

import importlib.util
import json
import sys

from .importing import import_named
from .wire.device import Device, Inspection, InspectionRequest
from .wire.protocol import from_json, to_json

ANSWER_PREFIX = "edge-harness inspection: "


def examine(request: InspectionRequest) -> Inspection:
    if missing := [name for name in request.modules if importlib.util.find_spec(name) is None]:
        return Inspection(problem=f"it has no {' or '.join(missing)}")
    try:
        devices = import_named(request.lister)(request) if request.lister else [Device("cpu")]
    except LookupError as error:
        return Inspection(problem=str(error))
    except (Exception, SystemExit) as error:
        return Inspection(problem=f"its runtime does not load ({type(error).__name__}: {error})")
    return Inspection(devices, None if devices else f"its {request.provider.name} finds no device")


def main() -> None:
    answer = examine(from_json(InspectionRequest, json.load(sys.stdin)))
    # Runtimes print what they like, so the answer marks its own line.
    print(f"\n{ANSWER_PREFIX}{to_json(answer)}", flush=True)
