"""The first step of a command that a laptop started on this host with --ssh."""

import argparse

from ..bench.ab.sides import parse_assignments
from ..config.settings import OPTIONS
from ..machine import laptop
from ..remote.runtimes import set_up_missing
from ..routes.table import Config, load_config
from .progress import showing_progress


@showing_progress()
def prepare_board(config: Config, arguments: argparse.Namespace) -> None:
    """Contact the laptop, and have it install the routes that the command will use."""
    laptop.attach()
    if arguments.command == "ab":
        sides = (parse_assignments(getattr(arguments, it), f"--{it}") for it in "ab")
        settings = ({name: it[name] for name in it.keys() & OPTIONS.keys()} for it in sides)
        set_up_missing(load_config({**config.options, **own}) for own in settings)
    elif hasattr(arguments, "route") and (arguments.command != "routes" or arguments.route):
        set_up_missing([config])
