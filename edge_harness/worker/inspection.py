"""Say whether this interpreter has what a route needs. One JSON request in, one answer out."""

import importlib.util
import json
import sys
from dataclasses import asdict
from typing import Any

from .runtimes.pytorch import devices as torch_devices

ANSWER_PREFIX = "edge-harness inspection: "


def examine(modules: list[str], provider: dict[str, Any] | None) -> dict[str, Any]:
    """A `problem` in words, or the provider's `devices`."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        return {"problem": f"it has no {' or '.join(missing)}"}
    if provider is None:
        return {"devices": [{"kind": "cpu"}]}
    try:
        if provider["name"] in torch_devices.PROVIDERS:
            devices = torch_devices.list_devices(provider["name"], modules)
        else:
            from .runtimes.ort.vendors import make_provider

            devices = make_provider(provider).devices()
    except LookupError as error:
        return {"problem": str(error)}
    except (Exception, SystemExit) as error:
        return {"problem": f"its runtime does not load ({type(error).__name__}: {error})"}
    if not devices:
        return {"problem": f"its {provider['name']} finds no device"}
    return {"devices": list(map(asdict, devices))}


def main() -> None:
    answer = examine(**json.load(sys.stdin))
    # Runtimes print what they like, so the answer marks its own line.
    print(f"\n{ANSWER_PREFIX}{json.dumps(answer)}", flush=True)
