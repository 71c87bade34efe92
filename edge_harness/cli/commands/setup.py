"""`edge-harness setup`"""

import argparse
from dataclasses import replace

from ...config.values import suggest
from ...errors import BadInput, ExitStatus
from ...routes.resolve import resolve
from ...routes.table import Config
from ..progress import showing_progress
from ..result import Result


@showing_progress()
def setup(config: Config, arguments: argparse.Namespace) -> Result:
    if (name := arguments.name) not in config.routes:
        raise BadInput(f'There is no route "{name}". {suggest(name, config.routes)}')
    spec = config.routes[name]
    python = spec.backend.set_up(spec, arguments.python)
    route = resolve(spec, replace(config.route_settings[name], allow_emulated=True))

    print(f"{name}: set up as {python}")
    if spec.beyond_setup:
        print(f"Setup cannot install {spec.beyond_setup}.")
    if route.interpreter and route.interpreter.executable != python:
        print(f"The route uses another interpreter instead: {route.interpreter.executable}")
    emulated = ", emulated, so it needs --allow-emulated" if route.emulated else ""
    print(route.reason or f"{name}: available on {route.device}{emulated}")
    return ExitStatus.PASSED, {
        "route": name,
        "interpreter": python,
        "requirements": spec.requirements,
        "not_installed": spec.beyond_setup,
        "available": route.available,
        "emulated": route.emulated,
        "reason": route.reason,
    }
