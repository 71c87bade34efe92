"""Open the signals that were asked for, and say why any cannot be watched."""

import os
from collections.abc import Callable, Iterable

import psutil

from ...config.settings import SIGNALS, Settings
from ...machine.listeners import find_server_processes
from ...machine.osfiles import Unreadable
from ...machine.processes import ProcessTree
from ...routes.registry import installed_routes
from ...sessions.activity import ActivityUnreadable
from .cpu import CpuSignal
from .gpu import gpu_signal
from .health import PowerSignal, ThermalSignal
from .signal import Signal


def open_signals(
    settings: Settings, loads_server: bool | None, also_ours: Iterable[int] = ()
) -> tuple[dict[str, Signal], dict[str, str]]:
    wanted = settings.signals or SIGNALS
    roots, blind = {os.getpid(), *also_ours}, None
    may_be_under_test = loads_server is not False
    if settings.url and may_be_under_test and {"cpu", "gpu"}.intersection(wanted):
        try:
            roots |= find_server_processes(settings.url)
        except Unreadable as why:
            blind = str(why) if loads_server else None
    openers: dict[str, Callable[[], Signal]] = {
        "cpu": lambda: CpuSignal(ProcessTree(roots), settings.max_foreign_cpu),
        "gpu": lambda: gpu_signal(ProcessTree(roots)),
        "thermal": ThermalSignal,
        "power": PowerSignal,
    }
    for backend in {route.backend for route in installed_routes().values()}:
        openers |= backend.signals(settings)
    signals, unwatched = {}, {}
    for name in SIGNALS:
        try:
            if name not in wanted:
                raise Unreadable("left out of --signals")
            signals[name] = openers[name]()
        except (Unreadable, psutil.Error, OSError) as why:
            unwatched[name] = str(why)
        except ActivityUnreadable as error:
            # The server's processes count as the harness's, so other clients would go unnoticed.
            others = ",".join(each for each in SIGNALS if each != name)
            error.args = (f"{error} To run without this signal, pass --signals {others}.",)
            raise
    for name in signals.keys() & {"cpu", "gpu"}:
        signals[name].blind = blind or signals[name].blind
    return signals, unwatched
