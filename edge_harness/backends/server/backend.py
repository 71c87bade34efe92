"""A model behind a server that the user runs. The harness only sends it requests."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ...config.settings import UNNAMED_MODEL, Settings
from ...planning.plan import Plan
from ...routes.resolve import ResolvedRoute
from ...routes.route import ENGINE_FEATURES, SERVER_ROUTE, Route
from ...sessions.session import Observable
from ...worker.wire.device import Device
from ..backend import Backend

if TYPE_CHECKING:
    from ...gate.signals.signal import Signal
    from ...sessions.text import TextEngine

log = logging.getLogger(__name__)


class ServerBackend(Backend):
    routes = (Route(SERVER_ROUTE, {"server": None}, dtypes=("unknown",)),)
    priority = 3
    is_external = is_server = True
    ignored_settings = frozenset({
        "device", "prefer", "mask", "allow_emulated", "emulated_text", "min_placement", "threads",
        "max_num_seqs", "max_num_batched_tokens", "digest_weights", "genai",
        "provider_dir", "profile_dir", *ENGINE_FEATURES,
    })  # fmt: skip
    default_model = UNNAMED_MODEL

    def is_for(self, model: str) -> bool:
        return True

    def resolve(self, spec: Route, settings: Settings, quick: bool) -> ResolvedRoute:
        route = ResolvedRoute(spec, settings, Device("server"))
        if not settings.url:
            return route.missing("no server was given.", "Give the server's address as --url.")
        from .discovery import TIMEOUT_S, ServerMissing, ServerRoute, find_server
        from .ollama.api import recognise

        try:
            server = recognise(find_server(settings.url, settings), TIMEOUT_S)
        except ServerMissing as missing:
            return route.missing(*missing.args)
        if server.dtype and settings.dtype not in ("auto", server.dtype):
            log.warning("--dtype is ignored: the server reports %s.", server.dtype)
        settings = replace(settings, model=server.shown_model, dtype=server.dtype or settings.dtype)
        device, is_visible = Device("server", name=str(server)), server.has_visible_processes()
        return ServerRoute(spec, settings, device, server=server, has_visible_processes=is_visible)

    def observes_on(self, route: ResolvedRoute) -> frozenset[Observable]:
        from .discovery import ServerRoute

        is_visible = isinstance(route, ServerRoute) and route.has_visible_processes
        return frozenset([Observable.MEMORY] if is_visible else [])

    async def open_text(self, plan: Plan) -> "TextEngine":
        from .discovery import ServerRoute
        from .ollama.api import FAMILY
        from .ollama.session import OllamaEngine
        from .session import ServerEngine

        is_ollama = isinstance(plan.route, ServerRoute) and plan.route.server.family == FAMILY
        return await (OllamaEngine if is_ollama else ServerEngine).open(plan)

    def signals(self, settings: Settings) -> dict[str, Callable[[], "Signal"]]:
        from .signal import ServerSignal

        return {"server": lambda: ServerSignal(settings.url, settings.metrics_url)}
