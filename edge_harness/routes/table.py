"""The run's configuration, merged from the command line and the host profile.

The command line overrides a route's table in the profile, which overrides the rest of the profile.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..config.profile import Profile, load_profile
from ..config.settings import DEFAULT_MODEL, Settings, parse_given
from ..config.values import suggest
from ..errors import BadInput
from .ignored import why_ignored
from .registry import installed_routes
from .route import DEFAULT_ROUTE, SERVER_ROUTE, Route

_WORKER_SETTINGS = ("route", "model", "dtype", "tokenizer")


@dataclass(frozen=True)
class Config:
    settings: Settings
    """The settings that apply outside any route."""
    routes: dict[str, Route]
    route_settings: dict[str, Settings]
    models: dict[str, tuple[str, ...]]
    """The models of each route. `route_settings` has only the last model given."""
    given: Mapping[str, str]
    """The settings given for this run outside the profile, each with its option name."""
    options: Mapping[str, object] = field(default_factory=dict, repr=False)
    """The values of those settings, as they were given."""

    @property
    def all_routes_selected(self) -> bool:
        return "all" in self.settings.route

    @property
    def has_pipeline(self) -> bool:
        """Whether the run is of a pipeline. --model and --url replace the profile's pipeline."""
        is_replaced = "pipeline" not in self.given and self.given.keys() & {"model", "url"}
        return bool(self.settings.pipeline and not is_replaced)

    def selected_routes(self) -> tuple[str, ...]:
        if self.all_routes_selected:
            return tuple(self.routes)
        if self.settings.route or self.settings.url:
            return self.settings.route or (SERVER_ROUTE,)
        return tuple(dict.fromkeys(map(self._default_route, self.models[DEFAULT_ROUTE])))

    def models_on(self, route: str) -> tuple[str, ...]:
        """Return the route's models. A route that was not named gets only those of its format."""
        is_for, is_named = self.routes[route].backend.is_for, route in self.settings.route
        return tuple(model for model in self.models[route] if is_named or is_for(model))

    def _default_route(self, model: str) -> str:
        on_cpu = (name for name, route in self.routes.items() if "cpu" in route.devices)
        names = (it for it in (DEFAULT_ROUTE, *on_cpu) if self.routes[it].backend.is_for(model))
        return next(names, DEFAULT_ROUTE)

    def was_named(self, route: str) -> bool:
        """Return False if only `all` selected the route. Such a route may be unavailable."""
        return not self.all_routes_selected or route in self.settings.route

    def ignored_on(self, route: str) -> Mapping[str, str]:
        """Return the settings that have no effect on the route, each with the reason."""
        return why_ignored(self.routes[route], self.route_settings[route])

    def warn_of_ignored(self, *cases: Mapping[str, str]) -> None:
        """Log a warning for each given option that all the cases ignore."""
        for name, option in self.given.items():
            if cases and all(name in ignored for ignored in cases):
                reasons = " or ".join(dict.fromkeys(ignored[name] for ignored in cases))
                logging.getLogger(__name__).warning("%s has no effect %s.", option, reasons)

    def warn_of_unused(self, route: str) -> None:
        """Log a warning for each option and model that a run of one model on the route ignores."""
        self.warn_of_ignored(self.ignored_on(route))
        if len(self.models[route]) > 1:
            logging.getLogger(__name__).warning(
                "Several models were given, and only the last is used: %s. "
                "To test each of them, use accept or bench.",
                self.route_settings[route].model,
            )


def load_config(given: Mapping[str, object], spell: Callable[[str], str] = str) -> Config:
    overrides = parse_given(given, spell)
    profile = load_profile(overrides.get("host_profile"))
    names = {**installed_routes(), **profile.routes}
    built = {name: _build_route(name, profile, ()) for name in names}
    routes = {name: route for name, (route, _) in built.items()}
    shared = profile.settings
    if "url" in overrides and "route" not in overrides and _is_for_workers(shared, routes):
        # --url selects the server route, so the profile's worker settings do not apply.
        shared = {name: value for name, value in shared.items() if name not in _WORKER_SETTINGS}
    route_settings, models = {}, {}
    for name, (route, adjusted) in built.items():
        default = {"model": (route.backend.default_model,)}
        route_settings[name] = _merge(default, shared, adjusted, overrides)
        models[name] = tuple(dict.fromkeys((default | shared | adjusted | overrides)["model"]))
    settings = _merge(shared, overrides)
    for name in settings.route:
        if name != "all" and name not in routes:
            raise BadInput(f'There is no route "{name}". {suggest(name, routes)}')
    spelled, options = {it: spell(it) for it in overrides}, {it: given[it] for it in overrides}
    return Config(settings, routes, route_settings, models, spelled, options)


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
    """Return the route as the profile defines it, and its own and inherited settings."""
    builtin = installed_routes()
    if name not in profile.routes:
        return builtin[name], {}
    table = profile.routes[name]
    keys = dict(table.keys)
    base = keys.pop("base", name)
    where = f"{profile.path}: [routes.{name}]"
    inherited: dict[str, Any] = {}
    if base == name and name in builtin:
        route = builtin[name]
    elif base == name:
        raise BadInput(f'{where} is a new route, so it needs a "base". {suggest(name, builtin)}')
    elif base in derived:
        raise BadInput(f"{where} is its own base, through {base}. Base it on a built-in route.")
    elif base not in builtin and base not in profile.routes:
        raise BadInput(f'{where} has the unknown base "{base}". {suggest(base, builtin)}')
    else:
        route, inherited = _build_route(base, profile, (*derived, name))
    return replace(with_keys(route, keys), name=name), {**inherited, **table.settings}


def with_keys(route: Route, table: Mapping[str, Any]) -> Route:
    """Return the route with a route table's keys. Options and variables add to the route's own."""
    keys = dict(table)
    options = keys.pop("provider_options", {})
    if route.provider:
        keys["provider"] = replace(route.provider, options={**route.provider.options, **options})
    keys["env"] = {**route.env, **keys.get("env", {})}
    return replace(route, **keys)
