"""`edge-harness doctor`"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ...doctor import describe_host, diagnose, without_secrets
from ...errors import BadInput, ExitStatus
from ...machine.devices.survey import Survey, survey
from ...results.record import to_plain
from ...routes.resolve import ResolvedRoute, masked, resolve_named
from ...routes.table import Config
from ...tables import print_table
from ..output_files import replace_file
from ..result import Result

_BUNDLE_START = '{\n  "bundle"'


def doctor(config: Config, arguments: argparse.Namespace) -> Result:
    settings, output = config.settings, arguments.output
    if output:
        _check_writable(output)
    selected = config.selected_routes() if settings.route or settings.url else ()
    names, named = selected or tuple(config.routes), set(filter(config.was_named, selected))
    with ThreadPoolExecutor() as pool:
        surveying = pool.submit(survey, all_npus=True)
        routes = list(pool.map(partial(resolve_named, config), names))
    host = surveying.result()
    wanted = named | {route.name for route in routes if route.available and not masked(route)}
    checked = [_check(route, host, show=route.name in wanted) for route in routes]
    # A missing route is an error only if the user named it, or if no route is available.
    required = [it for it in checked if it["name"] in wanted] or checked
    if others := [it for it in checked if it["name"] not in wanted]:
        print('Not available here. For all steps, run "edge-harness doctor --route ROUTE".')
        print_table(map(_summary, others), indent=2)
    bundle = {"bundle": 1, "host": without_secrets(describe_host(host), routes), "routes": checked}
    if output:
        _write(output, json.dumps(bundle, indent=2) + "\n")
        print(f"Wrote {output}. Read it before you attach it to a bug report.")
    stops = {it["stopped_at"] for it in required} - {None}
    status = ExitStatus.REFUSED if stops else ExitStatus.PASSED
    return ExitStatus.FAILED if "model" in stops else status, bundle


def _check(route: ResolvedRoute, host: Survey, show: bool) -> dict[str, Any]:
    """Run the route's steps. With `show`, print each step as it ends, in case the next hangs."""
    steps = []
    if show:
        print(route.name, flush=True)
    for finding in diagnose(route, host):
        steps.append(step := without_secrets(to_plain(asdict(finding)), [route]))
        if show:
            text = "\n".join(filter(None, [step["detail"], step["remedy"]]))
            print_table([(f"{finding.step:11}", f"{finding.status:14}", text)], indent=2)
    # A model that passes has shown that the driver works, even if the system lists none.
    failed = [it for it in steps if it["status"] == "failed"]
    stop = next(iter(failed), None if steps[-1]["status"] == "passed" else steps[-1])
    if show:
        print(flush=True)
    return {
        "name": route.name,
        "available": route.available,
        "passed": stop is None,
        "stopped_at": stop and stop["step"],
        "steps": steps,
        # Only the names, because any value may be a licence or an encryption key.
        "variables": sorted(route.spec.env),
        "provider_options": sorted(route.spec.provider.options if route.spec.provider else ()),
    }


def _summary(route: dict[str, Any]) -> tuple[str, ...]:
    step = next(it for it in route["steps"] if it["step"] == route["stopped_at"])
    return route["name"], step["step"], step["detail"]


def _check_writable(output: Path) -> None:
    """Check before the steps run that --output can be written, and has no other data."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("a+", errors="replace") as file:
            file.seek(0)
            start = file.read(len(_BUNDLE_START))
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot write {output} ({error}). Change --output.") from None
    if start not in ("", _BUNDLE_START):
        raise BadInput(f"{output} contains other data. Name another file as --output.")


def _write(output: Path, text: str) -> None:
    try:
        replace_file(output, text)
    except OSError as error:
        raise BadInput(f"Cannot write {output} ({error.strerror}). Change --output.") from None
