"""`edge-harness routes`"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ...errors import ExitStatus
from ...routes.resolve import ResolvedRoute, resolve_named
from ...routes.table import Config
from ...tables import print_table
from ..result import Result


def routes(config: Config, _: argparse.Namespace) -> Result:
    names = config.selected_routes() if config.settings.route else tuple(config.routes)
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(partial(resolve_named, config), names))
    described = list(map(_describe, found))
    print_table(map(_row, described))
    # An unavailable route is an error only if the user named it with --route.
    asked = [route for route in found if route.name in config.settings.route]
    missing = any(not route.available for route in asked)
    return ExitStatus.REFUSED if missing else ExitStatus.PASSED, {"routes": described}


def _row(route: dict[str, Any]) -> tuple[str, ...]:
    state = "emulated" if route["emulated"] else "missing" if route["reason"] else "available"
    detail = route["reason"] or route["interpreter"] or route["device_name"]
    return route["name"], route["device"], state, detail.removeprefix(f"{route['name']}: ")


def _describe(route: ResolvedRoute) -> dict[str, Any]:
    return {
        "name": route.name,
        "available": route.available,
        "reason": route.reason,
        "interpreter": route.executable,
        "device": route.device.kind,
        "device_name": route.device.name,
        "emulated": route.emulated,
    }
