"""What the user asked for: the command line over the route's table over the rest of the profile."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..config.profile import Profile, load_profile
from ..config.settings import DEFAULT_MODEL, Settings, parse_given
from ..config.values import suggest
from ..errors import BadInput
from .registry import installed_routes
from .route import DEFAULT_ROUTE, SERVER_ROUTE, Route

_OF_A_WORKER = ("route", "model", "dtype", "tokenizer")


@dataclass(frozen=True)
class Config:
    settings: Settings
    """The settings that hold where no route is concerned."""
    routes: dict[str, Route]
    route_settings: dict[str, Settings]
    models: dict[str, tuple[str, ...]]
    """The models of each route. Its `route_settings` name the last one given."""

    @property
    def all_routes_selected(self) -> bool:
        return "all" in self.settings.route

    def selected_routes(self) -> tuple[str, ...]:
        if self.all_routes_selected:
            return tuple(self.routes)
        return self.settings.route or (SERVER_ROUTE if self.settings.url else DEFAULT_ROUTE,)

    def was_named(self, route: str) -> bool:
        """False for a route that only `all` brought in, which may be missing without blame."""
        return not self.all_routes_selected or route in self.settings.route

    def warn_of_unused_models(self, route: str) -> None:
        """Log a warning if the route has several models, for a caller that uses only one."""
        if len(self.models[route]) > 1:
            logging.getLogger(__name__).warning(
                "Several models were given, and only the last is used: %s. "
                "To test each of them, use accept or bench.",
                self.route_settings[route].model,
            )


def load_config(given: Mapping[str, object], spell: Callable[[str], str] = str) -> Config:
    overrides = parse_given(given, spell)
    profile = load_profile(overrides.get("host_profile"))
    built = {
        name: _build_route(name, profile, ()) for name in {**installed_routes(), **profile.routes}
    }
    routes = {name: route for name, (route, _) in built.items()}
    shared = profile.settings
    if "url" in overrides and "route" not in overrides and _is_for_workers(shared, routes):
        # --url then selects the server, which has a model of its own.
        shared = {name: value for name, value in shared.items() if name not in _OF_A_WORKER}
    route_settings, models = {}, {}
    for name, (route, adjusted) in built.items():
        default = {"model": (route.backend.default_model,)}
        route_settings[name] = _merge(default, shared, adjusted, overrides)
        models[name] = tuple(dict.fromkeys((default | shared | adjusted | overrides)["model"]))
    settings = _merge(shared, overrides)
    for name in settings.route:
        if name != "all" and name not in routes:
            raise BadInput(f'There is no route "{name}". {suggest(name, routes)}')
    return Config(settings, routes, route_settings, models)


def _is_for_workers(settings: dict[str, Any], routes: dict[str, Route]) -> bool:
    local = {name for name, route in routes.items() if not route.backend.is_external}
    return bool(settings.get("route")) and local.issuperset(settings["route"])


def _merge(*layers: dict[str, Any]) -> Settings:
    merged = {name: value for layer in layers for name, value in layer.items()}
    merged["model"] = merged.get("model", [DEFAULT_MODEL])[-1]
    merged["label"] = {key: text for each in layers for key, text in each.get("label", {}).items()}
    merged.setdefault("history", Settings().history.absolute())  # A test may change directory.
    return Settings(**merged)


def _build_route(
    name: str, profile: Profile, derived: tuple[str, ...]
) -> tuple[Route, dict[str, Any]]:
    """A route as the profile has it, with the settings of its table and of its bases' tables."""
    if name not in profile.routes:
        return installed_routes()[name], {}
    table = profile.routes[name]
    keys = dict(table.keys)
    base = keys.pop("base", name)
    where = f"{profile.path}: [routes.{name}]"
    inherited: dict[str, Any] = {}
    if base == name and name in installed_routes():
        route = installed_routes()[name]
    elif base == name:
        raise BadInput(
            f'{where} is a new route, so it needs a "base". {suggest(name, installed_routes())}'
        )
    elif base in derived:
        raise BadInput(f"{where} is its own base, through {base}. Base it on a built-in route.")
    elif base not in installed_routes() and base not in profile.routes:
        raise BadInput(
            f'{where} has the unknown base "{base}". {suggest(base, installed_routes())}'
        )
    else:
        route, inherited = _build_route(base, profile, (*derived, name))

    options = keys.pop("provider_options", {})
    if route.provider:
        keys["provider"] = replace(route.provider, options={**route.provider.options, **options})
    keys["env"] = {**route.env, **keys.get("env", {})}
    return replace(route, name=name, **keys), {**inherited, **table.settings}
