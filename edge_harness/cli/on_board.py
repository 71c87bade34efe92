"""The first step of a command that a laptop started on this host with --ssh."""

import argparse
import logging
import os
from contextlib import suppress

from ..errors import BadInput, Refused
from ..machine import laptop
from ..routes.resolve import resolve
from ..routes.table import Config, load_config
from .progress import showing_progress


@showing_progress()
def prepare_board(config: Config, arguments: argparse.Namespace) -> None:
    """Contact the laptop, and have it install the routes that the command will use."""
    choices = laptop.attach()
    if not hasattr(arguments, "route") or (arguments.command == "routes" and not arguments.route):
        return
    for choice in choices:
        with suppress(BadInput):  # The command reports this, in its own words.
            own = load_config({**config.options, **choice})
            for name in filter(own.was_named, own.selected_routes()):
                _set_up_if_missing(own, name)


def _set_up_if_missing(config: Config, name: str) -> None:
    spec = config.routes[name]
    is_users_own = spec.python or spec.program or os.environ.get(spec.variable("PYTHON"))
    if is_users_own or spec.backend.is_external:
        return
    route = resolve(spec, config.route_settings[name], quick=True)
    if route.refusal and route.refusal.code == "route_unavailable":
        try:
            spec.backend.set_up(spec, None)
        except Refused as refused:  # The command then reports the route as unavailable.
            logging.getLogger(__name__).warning("%s", refused)
