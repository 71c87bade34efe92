"""`edge-harness setup`"""

import argparse
from dataclasses import replace

from ...config.values import suggest
from ...errors import BadInput, ExitStatus
from ...routes.resolve import resolve
from ...routes.route import PHONEMISER
from ...routes.setup import build_environment
from ...routes.table import Config
from ..progress import showing_progress
from ..result import Result


@showing_progress()
def setup(config: Config, arguments: argparse.Namespace) -> Result:
    if arguments.name == PHONEMISER.name:  # A voice's first run builds it too.
        python = build_environment(PHONEMISER, arguments.python)
        print(f"{PHONEMISER.name}: set up as {python}")
        return ExitStatus.PASSED, {"route": PHONEMISER.name, "interpreter": python}
    if (name := arguments.name) not in config.routes:
        raise BadInput(f'There is no route "{name}". {suggest(name, config.routes)}')
    spec = config.routes[name]
    executable = spec.backend.set_up(spec, arguments.python)
    route = resolve(spec, replace(config.route_settings[name], allow_emulated=True))

    print(f"{name}: set up as {executable}")
    if spec.beyond_setup:
        print(f"Setup cannot install {spec.beyond_setup}.")
    if route.executable not in (None, executable):
        kind = "interpreter" if route.interpreter else "program"
        print(f"The route uses another {kind} instead: {route.executable}")
    emulated = ", emulated, so it needs --allow-emulated" if route.emulated else ""
    print(route.reason or f"{name}: available on {route.device}{emulated}")
    return ExitStatus.PASSED, {
        "route": name,
        "interpreter": executable,
        "requirements": spec.requirements,
        "not_installed": spec.beyond_setup,
        "available": route.available,
        "emulated": route.emulated,
        "reason": route.reason,
    }
