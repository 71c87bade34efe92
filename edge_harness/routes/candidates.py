"""The routes and devices to try, in order, when the user has not chosen exactly one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..errors import BadInput
from .resolve import ResolvedRoute, resolve
from .table import Config


def candidates(
    config: Config, kinds: Sequence[str], for_text: bool = False, quick: bool = False
) -> Iterator[ResolvedRoute]:
    """Yield the routes to try: only on `--device` if given, otherwise on `--prefer` first.

    Named routes keep their order, each on its best device. Otherwise every route is tried on each
    of `kinds`. An unavailable route is yielded once, so that the caller can show the reason.
    """
    settings = config.settings
    named = bool(settings.route or (for_text and settings.url)) and not config.all_routes_selected
    names = config.selected_routes() if named else tuple(config.routes)
    rest: Sequence[str | None] = [None] if named else kinds
    wanted = [settings.device] if settings.device else [*filter(None, [settings.prefer]), *rest]
    seen: set[object] = set()
    for device in wanted:
        for name in names:
            spec, own = config.routes[name], config.route_settings[name]
            if not named and str(device).partition(":")[0] not in spec.devices:
                continue
            if not (named or spec.backend.is_for(own.model if for_text else "")):
                continue
            if spec.backend.is_external and not for_text:
                raise BadInput(f"{name} cannot run an ONNX graph. Choose another --route.")
            route = resolve(spec, replace(own, device=device or own.device), quick)
            if (attempt := (name, route.reason or route.device)) not in seen:
                seen.add(attempt)
                yield route
