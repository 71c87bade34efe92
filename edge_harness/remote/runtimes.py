"""On a board, set up the routes that the command needs before it starts."""

import logging
import os
from collections.abc import Iterable

from ..errors import Refused
from ..routes.resolve import resolve
from ..routes.table import Config

log = logging.getLogger(__name__)


def set_up_missing(configs: Iterable[Config]) -> None:
    """Install each selected route that has no runtime. `--route all` installs nothing."""
    for config in configs:
        for name in filter(config.was_named, config.selected_routes()):
            spec = config.routes[name]
            is_users = spec.python or spec.program or os.environ.get(spec.variable("PYTHON"))
            if is_users or spec.backend.is_external:
                continue
            route = resolve(spec, config.route_settings[name], quick=True)
            if route.refusal and route.refusal.code == "route_unavailable":
                try:
                    spec.backend.set_up(spec, None)
                except Refused as refused:  # The command reports the route as unavailable.
                    log.warning("%s", refused)
