"""`edge-harness init`"""

import argparse
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from ...config.profile import DEFAULT_PROFILE
from ...errors import BadInput, ExitStatus
from ...routes.inventory import Inventory, take_inventory
from ...routes.table import Config
from ...tables import as_line
from ..output_files import replace_file
from ..result import Result

_EXAMPLE_TEST = Path("test_my_model.py")
_EXAMPLE = '''\
"""Your own criteria. Each test runs on every route and model, and counts towards the verdict."""

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


async def test_knows_paris(edge_engine, edge_record):
    stream = await (await edge_engine.submit(QUESTION, max_tokens=16)).finish()
    edge_record(stream.usage, summary=stream.text)
    assert "Paris" in stream.text
'''


def init(config: Config, _: argparse.Namespace) -> Result:
    settings = config.settings
    files = {
        DEFAULT_PROFILE: lambda: "\n".join(
            _profile(take_inventory(config), settings.host or socket.gethostname(), settings.model)
        ),
        _EXAMPLE_TEST: lambda: _EXAMPLE,
    }
    kept = [path for path in files if os.path.lexists(path)]
    written = [path for path in files if path not in kept]
    for path in kept:
        print(f"Kept {path}, which exists. To get a new one, move it away and run init again.")
    for path in written:
        try:
            replace_file(path, files[path]())
        except OSError as error:
            raise BadInput(
                f"Cannot write {path} ({error.strerror}). Run init in a folder of your own."
            ) from None
        print(f"Wrote {path}.")
    print('Next, run "edge-harness accept", or "pytest --edge-with-criteria" to add your own test.')
    return ExitStatus.PASSED, {"written": written, "kept": kept}


def _profile(inventory: Inventory, host: str, model: str) -> Iterator[str]:
    """Yield the lines of a host profile that selects a route for each usable accelerator."""
    yield "# Settings for edge-harness in this folder. Any option can be set here, by its name.\n"
    yield "# Records are compared under this name. Keep it if the machine is renamed."
    yield f"host = {_toml(host)}\n"
    yield f"# model = {_toml(model)}"
    yield '# limit = ["ttft_s.p95<0.5", "decode_tok_s>=20"]\n'
    for device in inventory.devices:
        yield as_line(f"# {device.id} ({device.name}): {', '.join(device.routes or ['no route'])}")
        for route in device.missing_routes:
            yield f'#   not available: {route}. See "edge-harness doctor --route {route}".'
    usable = [it for it in inventory.devices if it.runnable and not it.emulated]
    routes = dict.fromkeys(it.routes[0] for it in usable if it.routes and it.kind != "cpu")
    # Without a route, the harness picks the CPU route that suits the model's format.
    yield f"route = {_toml(list(routes))}\n" if routes else '# route = ["ort-cpu"]\n'


def _toml(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)  # TOML's strings have JSON's escapes.
