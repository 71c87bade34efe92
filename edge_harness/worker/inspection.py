"""Check that this interpreter has what a route needs. The request and the answer are JSON."""

import importlib.util
import json
import sys

from .importing import import_named
from .wire.device import Device, Inspection, InspectionRequest
from .wire.protocol import from_json, to_json

ANSWER_PREFIX = "edge-harness inspection: "


def examine(request: InspectionRequest) -> Inspection:
    """Return the provider's devices, or the reason why this interpreter cannot use any."""
    if missing := [name for name in request.modules if importlib.util.find_spec(name) is None]:
        return Inspection(problem=f"this interpreter has no {' or '.join(missing)}")
    try:
        devices = import_named(request.lister)(request) if request.lister else [Device("cpu")]
    except LookupError as error:
        return Inspection(problem=str(error))
    except (Exception, SystemExit) as error:
        return Inspection(problem=f"the runtime failed to load ({type(error).__name__}: {error})")
    return Inspection(devices, None if devices else f"{request.provider.name} finds no device")


def main() -> None:
    answer = examine(from_json(InspectionRequest, json.load(sys.stdin)))
    # Runtimes also print to standard output, so a prefix marks the line with the answer.
    print(f"\n{ANSWER_PREFIX}{to_json(answer)}", flush=True)
